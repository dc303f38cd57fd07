reshard_layer(engines SOURCES hf.cpp parameters.cpp sglang.cpp vllm.cpp PUBLIC reshard_models)
