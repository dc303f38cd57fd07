reshard_layer(cpu
  SOURCES batch.cpp computed_buffer.cpp copy_digester.cpp cpu_device.cpp
          prefetcher.cpp kernels/copy.cpp kernels/differences.cpp kernels/digest.cpp kernels/formula.cpp
          kernels/quantize.cpp kernels/rearrange.cpp
  PUBLIC reshard_interface
  PRIVATE hwy::hwy $<BUILD_INTERFACE:Eigen3::Eigen>)

# Highway includes these files again for each instruction set.
set_source_files_properties(kernels/copy.cpp kernels/differences.cpp kernels/digest.cpp kernels/quantize.cpp
  kernels/rearrange.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add rounds once less, and the bytes would then depend on the CPU.
set_source_files_properties(kernels/formula.cpp kernels/quantize.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
