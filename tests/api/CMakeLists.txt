# These run again under mpirun.
add_library(job_tests OBJECT ../support/allocations.cpp
  failure_test.cpp frozen_test.cpp transform_test.cpp resources_test.cpp update_test.cpp)
target_link_libraries(job_tests PUBLIC test_harness)
target_compile_options(job_tests PRIVATE ${quick_to_compile})

reshard_test(api THREADS SOURCES connection_test.cpp digest_test.cpp exchange_test.cpp refusal_test.cpp
  simulation_test.cpp traffic_test.cpp report_test.cpp staged_test.cpp LINK job_tests test_threads)
