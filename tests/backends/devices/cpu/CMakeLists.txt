reshard_test(cpu THREADS SOURCES device_test.cpp digest_accumulator_test.cpp quantize_test.cpp tuning_test.cpp
  LINK test_harness hwy::hwy)
