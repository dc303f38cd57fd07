reshard_layer(resharder
  SOURCES accounts.cpp agreement.cpp audit.cpp catalog.cpp copy_table.cpp delta_code.cpp delta_transport.cpp
          element_at.cpp emitter.cpp frozen_check.cpp grouping.cpp ledger.cpp local_ranks.cpp overlap_check.cpp
          planner.cpp proof.cpp relay.cpp replica_check.cpp running_digest.cpp schedule.cpp staging.cpp survey.cpp
          tasks.cpp trips.cpp updater.cpp
          cpu/batch.cpp cpu/cpu_device.cpp cpu/differences.cpp cpu/digest_kernels.cpp cpu/kernels.cpp cpu/meter.cpp
          cpu/pack_tuner.cpp cpu/prefetcher.cpp cpu/reading.cpp cpu/tally_sheet.cpp
  PUBLIC reshard_interface
  PRIVATE hwy::hwy)

# Highway includes these files again for each instruction set.
set_source_files_properties(cpu/differences.cpp cpu/digest_kernels.cpp cpu/kernels.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
