reshard_layer(models SOURCES config.cpp families.cpp model.cpp outline.cpp PUBLIC reshard_interface)
