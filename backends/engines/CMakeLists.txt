reshard_layer(engines SOURCES hf.cpp vllm.cpp PUBLIC reshard_models)
