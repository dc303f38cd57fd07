reshard_layer(transforms
  SOURCES block_amax.cpp dequantize.cpp formula_view.cpp merge.cpp pass.cpp pipeline.cpp quantize.cpp transform.cpp
          transformed_source.cpp
  PUBLIC reshard_update reshard_cpu
  PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)

# A fused multiply-add rounds once less, and the bytes would then depend on the CPU.
target_compile_options(reshard_transforms PRIVATE -ffp-contract=off)
