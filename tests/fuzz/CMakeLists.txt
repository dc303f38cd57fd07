add_library(test_fuzz_targets STATIC conversation.cpp targets.cpp)
target_link_libraries(test_fuzz_targets PUBLIC reshard::reshard reshard_tcp test_torch_writer)

reshard_test(fuzz_replay SOURCES replay_test.cpp LINK test_fuzz_targets)

option(RESHARD_FUZZ "Build the libFuzzer program, which needs clang" OFF)
if(RESHARD_FUZZ)
  # libFuzzer has a main() of its own, so the linker must be able to leave out that of the tests.
  set_source_files_properties(../support/main.cpp DIRECTORY .. PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  add_executable(reshard_fuzz fuzzer.cpp)
  target_link_libraries(reshard_fuzz PRIVATE test_fuzz_targets)
  target_link_options(reshard_fuzz PRIVATE -fsanitize=fuzzer)
  set_target_properties(reshard_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
