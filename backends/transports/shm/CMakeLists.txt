reshard_layer(shm SOURCES fd_channel.cpp shm_transport.cpp PUBLIC reshard_interface)
