reshard_layer(connect SOURCES assembly.cpp bootstrap.cpp PUBLIC reshard_update)
