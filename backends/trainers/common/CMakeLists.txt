reshard_layer(trainer_common SOURCES source.cpp PUBLIC reshard_models)
