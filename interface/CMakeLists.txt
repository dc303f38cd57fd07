reshard_layer(interface
  SOURCES digest.cpp dtype.cpp file.cpp geometry.cpp hasher.cpp json.cpp layout.cpp layout_builder.cpp layout_join.cpp
          layout_json.cpp posix.cpp process_group.cpp
  PUBLIC fmt::fmt Threads::Threads $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(reshard_interface SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
