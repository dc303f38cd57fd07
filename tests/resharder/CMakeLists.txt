# These run again under mpirun.
add_library(emitter_tests OBJECT emitter_test.cpp)
target_link_libraries(emitter_tests PUBLIC test_harness)
target_compile_options(emitter_tests PRIVATE ${quick_to_compile})

reshard_test(resharder THREADS SOURCES delta_test.cpp device_test.cpp fp8_kernels_test.cpp planner_test.cpp tally_sheet_test.cpp tuning_test.cpp LINK emitter_tests test_threads hwy::hwy)
