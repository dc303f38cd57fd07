reshard_layer(shm SOURCES descriptor_post.cpp host.cpp shm_transport.cpp PUBLIC reshard_interface)
