reshard_layer(tcp
  SOURCES message_socket.cpp tcp_control_plane.cpp tcp_transport.cpp
  PUBLIC reshard_interface)
