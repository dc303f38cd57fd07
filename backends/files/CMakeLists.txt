reshard_layer(files
  SOURCES checkpoint.cpp contents.cpp hub_names.cpp safetensors_reader.cpp
  PUBLIC reshard_models
  PRIVATE reshard_engines reshard_fsdp reshard_megatron)
