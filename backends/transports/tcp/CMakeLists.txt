reshard_layer(tcp
  SOURCES interfaces.cpp message_socket.cpp tcp_control_plane.cpp tcp_transport.cpp
  PUBLIC reshard_interface)
