reshard_layer(models SOURCES config.cpp families.cpp model.cpp PUBLIC reshard_interface)
