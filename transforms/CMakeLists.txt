reshard_layer(transforms
  SOURCES dequantise.cpp fp8_kernels.cpp gauge.cpp local_rank.cpp merge.cpp patch.cpp pipeline.cpp quantise.cpp
          stage.cpp transform.cpp
  PUBLIC reshard_interface reshard_resharder
  PRIVATE hwy::hwy $<BUILD_INTERFACE:Eigen3::Eigen>)

# A fused multiply-add rounds once less, and the bytes would then depend on the CPU.
target_compile_options(reshard_transforms PRIVATE -ffp-contract=off)
# Highway includes this file again for each instruction set.
set_source_files_properties(fp8_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
