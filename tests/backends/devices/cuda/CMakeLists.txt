set(simulator ${CMAKE_CURRENT_BINARY_DIR}/simulated)
find_path(RESHARD_NCCL_INCLUDE_DIR nccl.h HINTS ${RESHARD_CUDA_INCLUDE_DIR})

function(skipped name reason)
  add_test(NAME ${name} COMMAND sh -c "echo 'SKIPPED: ${reason}'; exit 77")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

if(NOT RESHARD_HAS_CUDA)
  skipped(cuda "built without CUDA")
  return()
endif()

# The same program runs on a GPU, where there is one, and over the simulator.
reshard_test(cuda
  SOURCES cluster.cpp gpu_fixture.cpp kernel_test.cpp main.cpp ordering_test.cpp overtaking_test.cpp transform_test.cpp
          trouble_test.cpp update_test.cpp ${PROJECT_SOURCE_DIR}/tests/support/allocations.cpp
  LINK test_threads ${CMAKE_DL_LIBS})
set_tests_properties(cuda PROPERTIES SKIP_RETURN_CODE 77)

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# python_test(NAME FILE ENVIRONMENT...)
function(python_test name file)
  add_test(NAME ${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${file} --verbose)
  set(environment PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/tools/reshard RESHARD=$<TARGET_FILE:reshard>
    RESHARD_MPIEXEC=$<$<TARGET_EXISTS:reshard_mpi>:${MPIEXEC_EXECUTABLE}> ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
endfunction()

python_test(cuda_program test_program.py)
add_test(NAME cuda_waits_listed COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/remove_waits.py --check)
if(RESHARD_CUDA_ARCHITECTURES)
  list(JOIN RESHARD_CUDA_ARCHITECTURES "," architectures)
  python_test(cuda_machine_code test_machine_code.py PTXAS=${RESHARD_CUDA_BIN_DIR}/ptxas ARCHITECTURES=${architectures}
    KERNEL=${PROJECT_BINARY_DIR}/backends/devices/cuda/kernel)
endif()

if(NOT RESHARD_NCCL_INCLUDE_DIR)
  skipped(cuda_simulated "the simulator needs nccl.h")
  return()
endif()

add_library(simulated_cuda SHARED simulator/grid.cpp simulator/libcuda.cpp simulator/runtime.cpp)
add_library(simulated_nccl SHARED simulator/libnccl.cpp)
target_include_directories(simulated_cuda PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/interface/include)
target_include_directories(simulated_cuda SYSTEM PUBLIC ${RESHARD_CUDA_INCLUDE_DIR} ${RESHARD_NCCL_INCLUDE_DIR})
target_compile_options(simulated_cuda PRIVATE -fno-strict-aliasing -O1)
target_compile_options(simulated_nccl PRIVATE ${quick_to_compile})
target_link_libraries(simulated_cuda PUBLIC fmt::fmt Threads::Threads)
target_link_libraries(simulated_nccl PRIVATE simulated_cuda)
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${simulator})
set_target_properties(simulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${simulator})
add_custom_target(simulator DEPENDS simulated_cuda simulated_nccl)

add_test(NAME cuda_simulated COMMAND cuda_test)
set_tests_properties(cuda_simulated PROPERTIES TIMEOUT 600 ENVIRONMENT "LD_LIBRARY_PATH=${simulator};RESHARD_SIMULATED=1")
python_test(cuda_program_simulated test_program.py LD_LIBRARY_PATH=${simulator} RESHARD_SIMULATED=1)
