reshard_layer(megatron
  SOURCES key.cpp layout.cpp parallelism.cpp parameter.cpp settings.cpp shard.cpp trainer.cpp
  PUBLIC reshard_models)
