reshard_test(backends SOURCES cuts_test.cpp forward_test.cpp recordings_test.cpp specs_test.cpp
  LINK test_harness Eigen3::Eigen)
