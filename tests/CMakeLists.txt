find_package(Catch2 REQUIRED)

# Catch2 2 is a header, and its runner is compiled here; Catch2 3 is a library.
add_library(test_support STATIC support/main.cpp support/runner.cpp support/scratch.cpp)
# A program may have a main() of its own.
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC Catch2::Catch2 reshard_interface)
target_compile_definitions(test_support PUBLIC
  RESHARD_CATCH_VERSION=${Catch2_VERSION_MAJOR} RESHARD_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

# Weights, layouts and jobs, for tests of updates. A job's processes come from test_threads, or from mpirun.
add_library(test_harness STATIC
  support/fixture.cpp support/job.cpp support/layouts.cpp support/loaded.cpp support/models.cpp
  support/random_layouts.cpp support/reference_digest.cpp support/shards.cpp support/transformed.cpp)
target_link_libraries(test_harness PUBLIC test_support reshard::reshard)
target_include_directories(test_harness SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# It calls run_each(), which only programs that run jobs have, so the linker must be able to leave it out.
set_source_files_properties(support/job.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_library(test_threads OBJECT support/fake_network.cpp support/tampering.cpp support/threads.cpp)
target_link_libraries(test_threads PUBLIC test_harness)

# Optimising a test takes far longer than running it.
set(quick_to_compile -O0)
set_source_files_properties(support/runner.cpp PROPERTIES COMPILE_OPTIONS ${quick_to_compile})

add_custom_target(thread_tests)
if(RESHARD_SANITIZE STREQUAL "thread")
  set(test_filter "~[serial]")  # Long cases that start no thread.
endif()

# reshard_test(NAME [THREADS] SOURCES ... LINK ...): one Catch2 program, run by CTest.
# THREADS marks one that is worth running under ThreadSanitizer: it gets the label `threads`, and `thread_tests` builds it.
function(reshard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "THREADS" "" "SOURCES;LINK")
  add_executable(${name}_test ${test_SOURCES})
  target_link_libraries(${name}_test PRIVATE test_support ${test_LINK})
  target_compile_options(${name}_test PRIVATE ${quick_to_compile})
  add_test(NAME ${name} COMMAND ${name}_test ${test_filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  if(test_THREADS)
    set_tests_properties(${name} PROPERTIES LABELS threads)
    add_dependencies(thread_tests ${name}_test)
  endif()
endfunction()

add_subdirectory(interface)
add_subdirectory(resharder)
add_subdirectory(backends)
add_subdirectory(backends/checkpoints)
add_subdirectory(backends/devices/cpu)
add_subdirectory(backends/devices/cuda cuda)
add_subdirectory(backends/models)
add_subdirectory(backends/transports)
add_subdirectory(api)
add_subdirectory(tools/reshard)
add_subdirectory(fuzz)
if(NOT RESHARD_SANITIZE)
  add_subdirectory(package)
endif()
if(RESHARD_PYTHON)
  add_subdirectory(python)
endif()
if(TARGET reshard_mpi)
  add_subdirectory(backends/transports/mpi)
endif()
