reshard_layer(fsdp
  SOURCES fsdp1.cpp fsdp2.cpp checkpoint/dcp_safetensors.cpp checkpoint/rank_reader.cpp
  PUBLIC reshard_models reshard_checkpoint_common
  PRIVATE reshard_safetensors reshard_torch)
