reshard_layer(update
  SOURCES emitter.cpp group_buffers.cpp overlap_check.cpp transform_runner.cpp update_runner.cpp
  PUBLIC reshard_digest reshard_transforms)
