add_subdirectory(support)
add_subdirectory(layout)

reshard_layer(interface SOURCES digest.cpp overflow.cpp process_group.cpp PUBLIC reshard_layout)
