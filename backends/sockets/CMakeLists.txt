reshard_layer(sockets SOURCES channel.cpp interfaces.cpp socket_plane.cpp socket_transport.cpp PUBLIC reshard_interface)
