reshard_test(backends SOURCES forward_test.cpp recordings_test.cpp shardings_test.cpp specs_test.cpp
  trainers/sources_test.cpp
  LINK test_harness Eigen3::Eigen)
