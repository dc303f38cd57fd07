reshard_layer(fsdp SOURCES fsdp1.cpp fsdp2.cpp PUBLIC reshard_models)
