reshard_layer(megatron SOURCES key.cpp layout.cpp parallelism.cpp parameter.cpp PUBLIC reshard_models)
