reshard_layer(sockets SOURCES channel.cpp socket_plane.cpp PUBLIC reshard_interface)
