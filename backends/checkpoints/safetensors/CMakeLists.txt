reshard_layer(safetensors
  SOURCES engine_shards.cpp file_sink.cpp reader.cpp writer.cpp
  PUBLIC reshard_checkpoint_common)
