reshard_layer(shm SOURCES fd_channel.cpp host.cpp shm_transport.cpp PUBLIC reshard_interface)
