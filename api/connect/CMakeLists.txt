reshard_layer(connect SOURCES assembly.cpp bootstrap.cpp cores.cpp PUBLIC reshard_update)
