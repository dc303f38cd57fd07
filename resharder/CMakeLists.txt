reshard_layer(resharder
  SOURCES agreement.cpp catalog.cpp copy_table.cpp emitter.cpp grouping.cpp planner.cpp proof.cpp schedule.cpp staging.cpp
          updater.cpp cpu/cpu_device.cpp cpu/kernels.cpp cpu/reading.cpp
  PUBLIC reshard_interface
  PRIVATE hwy::hwy)
