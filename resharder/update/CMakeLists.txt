reshard_layer(update
  SOURCES emitter.cpp group_buffers.cpp overlap_check.cpp transform_runner.cpp updater.cpp
  PUBLIC reshard_digest reshard_transforms)
