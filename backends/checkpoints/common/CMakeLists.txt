reshard_layer(checkpoint_common SOURCES contents.cpp layout_collector.cpp tied_head.cpp PUBLIC reshard_models)
