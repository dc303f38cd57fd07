find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

set(environment RESHARD=$<TARGET_FILE:reshard> PYTHONDONTWRITEBYTECODE=1)
if(TARGET reshard_mpi)
  list(APPEND environment RESHARD_MPIEXEC=${MPIEXEC_EXECUTABLE})
else()
  list(APPEND environment RESHARD_MPIEXEC=)
endif()

foreach(topic IN ITEMS choice convert damage families fp8 inspect like limits live megatron output overflow plan
    publishing stored usage verify)
  add_test(NAME cli_${topic} COMMAND Python3::Interpreter -m unittest --verbose test_${topic}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(cli_${topic} PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")
endforeach()
