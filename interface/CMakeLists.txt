add_subdirectory(support)
add_subdirectory(layout)

reshard_layer(interface
  SOURCES digest.cpp overflow.cpp process_group.cpp transport_factory.cpp
  PUBLIC reshard_layout)
