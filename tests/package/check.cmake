# Installs the package, moves it, and builds and runs the examples against nothing else.

function(run)
  execute_process(COMMAND ${ARGV} OUTPUT_VARIABLE output ERROR_VARIABLE errors RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${ARGV} ended with ${status}:\n${output}${errors}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(build example)
  run(${CMAKE_COMMAND} -S ${SOURCE}/examples/${example} -B ${WORK}/${example} -G ${GENERATOR}
      -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${WORK}/prefix ${ARGN})
  run(${CMAKE_COMMAND} --build ${WORK}/${example})
endfunction()

function(expect wanted)
  if(NOT output STREQUAL wanted)
    message(FATAL_ERROR "wanted:\n${wanted}got:\n${output}")
  endif()
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/elsewhere)
file(RENAME ${WORK}/elsewhere ${WORK}/prefix)
run(${WORK}/prefix/bin/reshard --version)

build(own_source_and_sink -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON)
run(${WORK}/own_source_and_sink/own_source_and_sink)
expect([[
rank 0 has version 1: 0 6 12 18 1 7 13 19 2 8 14 20
rank 1 has version 1: 3 9 15 21 4 10 16 22 5 11 17 23
rank 0 has version 2: 100 106 112 118 101 107 113 119 102 108 114 120
rank 1 has version 2: 103 109 115 121 104 110 116 122 105 111 117 123
]])

build(any_trainer -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON)
run(${WORK}/any_trainer/any_trainer ${SOURCE}/tests/data/models/llama)
string(REGEX MATCH "1:[0-9a-f]+" digest "${output}")
expect("FSDP1 gives the digest ${digest}\nFSDP2 gives the digest ${digest}\nMegatron gives the digest ${digest}\n")

if(NOT MPIEXEC)
  message(STATUS "Not run: the fsdp_to_vllm example, since MPI was not built")
  return()
endif()
build(fsdp_to_vllm)
run(${MPIEXEC} -n 2 --oversubscribe ${WORK}/fsdp_to_vllm/fsdp_to_vllm ${SOURCE}/tests/data/models/llama)
expect("the engine has version 1\nthe engine has version 2\nthe engine has version 3\n")
