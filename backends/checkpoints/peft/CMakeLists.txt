reshard_layer(peft
  SOURCES lora_adapter.cpp lora_settings.cpp
  PUBLIC reshard_checkpoint_common
  PRIVATE reshard_safetensors reshard_torch)
