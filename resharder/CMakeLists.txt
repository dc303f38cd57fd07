reshard_layer(resharder
  SOURCES agreement.cpp catalog.cpp copy_table.cpp emitter.cpp grouping.cpp planner.cpp proof.cpp schedule.cpp staging.cpp
          trips.cpp updater.cpp cpu/batch.cpp cpu/cpu_device.cpp cpu/kernels.cpp
          cpu/pack_tuner.cpp cpu/prefetcher.cpp cpu/reading.cpp
  PUBLIC reshard_interface
  PRIVATE hwy::hwy)

# Highway includes this file again for each instruction set.
set_source_files_properties(cpu/kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
