add_library(test_forge STATIC forge.cpp)
target_link_libraries(test_forge PUBLIC test_support)

reshard_test(files
  SOURCES bad_input_test.cpp changes_test.cpp containers_test.cpp logical.cpp reading_test.cpp
  LINK reshard::reshard test_forge)
