reshard_layer(collective SOURCES collective.cpp PUBLIC reshard_interface)
