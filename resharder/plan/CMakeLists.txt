reshard_layer(plan
  SOURCES copy_table.cpp digest_plan.cpp grouping.cpp planner.cpp proof.cpp schedule.cpp
          tasks.cpp fused_routes.cpp
  PUBLIC reshard_interface)
