reshard_layer(engines SOURCES hf.cpp parameters.cpp vllm.cpp PUBLIC reshard_models)
