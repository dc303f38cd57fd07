reshard_layer(plan
  SOURCES copy_table.cpp digest_plan.cpp grouping.cpp local_ranks.cpp planner.cpp proof.cpp relay.cpp schedule.cpp
          tasks.cpp transfers.cpp
  PUBLIC reshard_interface)
