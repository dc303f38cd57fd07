reshard_layer(fsdp
  SOURCES layouts.cpp checkpoint/dcp_reader.cpp checkpoint/dcp_safetensors.cpp checkpoint/rank_reader.cpp
  PUBLIC reshard_trainer_common reshard_torch
  PRIVATE reshard_safetensors)
