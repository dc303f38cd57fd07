reshard_layer(checkpoint_common SOURCES contents.cpp tied_head.cpp PUBLIC reshard_models)
