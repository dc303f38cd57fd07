reshard_layer(megatron SOURCES layout.cpp parallelism.cpp parameter.cpp PUBLIC reshard_models)
