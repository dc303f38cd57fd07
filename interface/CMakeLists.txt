reshard_layer(interface
  SOURCES checksums.cpp digest.cpp dtype.cpp fail.cpp file.cpp forks.cpp geometry.cpp hasher.cpp json.cpp layout.cpp
          layout_builder.cpp layout_join.cpp layout_json.cpp overflow.cpp posix.cpp process_group.cpp
  PUBLIC fmt::fmt Threads::Threads $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  PRIVATE ${LIBDEFLATE_LIBRARY})
target_include_directories(reshard_interface SYSTEM PRIVATE ${LIBDEFLATE_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
