reshard_layer(megatron
  SOURCES key.cpp layout.cpp parameters.cpp settings.cpp sharded_tensor.cpp trainer.cpp
          checkpoint/dist_reader.cpp checkpoint/rank_reader.cpp checkpoint/settings.cpp
  PUBLIC reshard_trainer_common reshard_torch
  PRIVATE ${YAML_CPP_LIBRARIES})
