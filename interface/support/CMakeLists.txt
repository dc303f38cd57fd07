reshard_layer(support
  SOURCES checksums.cpp fail.cpp file.cpp forks.cpp hasher.cpp host.cpp json.cpp posix.cpp
  PUBLIC fmt::fmt Threads::Threads $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  PRIVATE ${LIBDEFLATE_LIBRARY})
target_include_directories(reshard_support PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/interface/include>)
target_include_directories(reshard_support SYSTEM PRIVATE ${LIBDEFLATE_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
