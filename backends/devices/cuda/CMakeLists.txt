# Nothing links to CUDA: the driver is loaded when asked for. Only driver.cpp and the kernels need the toolkit.
reshard_layer(cuda
  SOURCES address_table.cpp cuda_device.cpp formula_table.cpp host_bounce.cpp tables.cpp
  PUBLIC reshard_interface
  PRIVATE ${CMAKE_DL_LIBS})

if(NOT RESHARD_HAS_CUDA)
  target_sources(reshard_cuda PRIVATE no_driver.cpp)
  return()
endif()

# A fused multiply-add rounds once less than the CPU does.
set(ptx ${CMAKE_CURRENT_BINARY_DIR}/kernel.ptx)
add_custom_command(OUTPUT ${ptx}
  COMMAND ${RESHARD_NVCC} -std=c++20 --expt-relaxed-constexpr -ccbin ${RESHARD_NVCC_HOST} -arch=compute_80 -ptx
          --fmad=false -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/interface/include -MD -MF ${ptx}.d -o ${ptx}
          ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernel.cu
  DEPENDS kernels/kernel.cu DEPFILE ${ptx}.d VERBATIM)

# Later GPUs compile the PTX. The image is not compressed, since drivers before 12.4 do not know the newer methods.
list(TRANSFORM RESHARD_CUDA_ARCHITECTURES PREPEND --gpu-code=sm_ OUTPUT_VARIABLE codes)
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(OUTPUT ${image}
  COMMAND ${RESHARD_NVCC} -ccbin ${RESHARD_NVCC_HOST} -fatbin --no-compress -arch=compute_80 --gpu-code=compute_80 ${codes}
          -o ${image} ${ptx}
  DEPENDS ${ptx} VERBATIM)

target_sources(reshard_cuda PRIVATE driver.cpp ${image})
target_include_directories(reshard_cuda SYSTEM PRIVATE ${RESHARD_CUDA_INCLUDE_DIR})
target_compile_definitions(reshard_cuda PRIVATE RESHARD_KERNEL_IMAGE="${image}")
set_source_files_properties(driver.cpp PROPERTIES OBJECT_DEPENDS ${image} SKIP_UNITY_BUILD_INCLUSION ON)
