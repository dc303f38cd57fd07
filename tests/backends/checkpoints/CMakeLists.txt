add_library(test_torch_writer STATIC torch_writer.cpp)
target_link_libraries(test_torch_writer PUBLIC test_support)

reshard_test(checkpoints
  SOURCES bad_input_test.cpp changes_test.cpp containers_test.cpp logical.cpp pieces_test.cpp reading_test.cpp
  LINK test_harness test_torch_writer)
