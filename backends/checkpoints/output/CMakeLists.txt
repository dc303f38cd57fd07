reshard_layer(checkpoint_output SOURCES companions.cpp config.cpp folder.cpp PUBLIC reshard_safetensors)
