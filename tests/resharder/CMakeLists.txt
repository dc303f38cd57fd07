# These run again under mpirun.
add_library(emitter_tests OBJECT update/emitter_test.cpp)
target_link_libraries(emitter_tests PUBLIC test_harness)
target_compile_options(emitter_tests PRIVATE ${quick_to_compile})

reshard_test(resharder THREADS SOURCES plan/planner_test.cpp LINK emitter_tests test_threads)
