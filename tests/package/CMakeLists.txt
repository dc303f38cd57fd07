add_test(NAME package
  COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSOURCE=${PROJECT_SOURCE_DIR}
          -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work -DCOMPILER=${CMAKE_CXX_COMPILER} -DGENERATOR=${CMAKE_GENERATOR}
          -DMPIEXEC=$<$<TARGET_EXISTS:reshard_mpi>:${MPIEXEC_EXECUTABLE}> -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
set_tests_properties(package PROPERTIES
  TIMEOUT 600 ENVIRONMENT "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")

# Never built. It tells clang-tidy and editors how the examples compile.
file(GLOB examples ${PROJECT_SOURCE_DIR}/examples/*/main.cpp)
add_library(examples OBJECT EXCLUDE_FROM_ALL ${examples})
target_link_libraries(examples PRIVATE reshard::reshard $<TARGET_NAME_IF_EXISTS:reshard_mpi>)
set_target_properties(examples PROPERTIES UNITY_BUILD OFF)
