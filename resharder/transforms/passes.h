#pragma once

#include "resharder/transforms/pass.h"

// The transformations, in the order in which they apply. Each finds the tensors that it is needed for by comparing the
// pipeline's layout with the `target`. It throws InputError for one that it cannot serve.

namespace reshard::transforms {

/// Matrices in block FP8 that the target holds wider, or that have an adapter.
void dequantize(Pipeline& pipeline, const TensorsByName& target);

/// Matrices with a LoRA adapter that the target has no place for.
void merge_adapters(Pipeline& pipeline, const TensorsByName& target);

/// Matrices that the target holds in block FP8, and the pipeline has no scales for.
void quantize(Pipeline& pipeline, const TensorsByName& target, bool power_of_two_scales);

/// Whether merge_adapters() has something to merge into `matrix`.
[[nodiscard]] bool is_adapted(const Tensor& matrix, const TensorsByName& source, const TensorsByName& target);

/// The type to make a matrix in for the target, so that it is rounded once.
[[nodiscard]] inline DType type_for(const TensorsByName::Entry& wanted) {
  return wanted.dtype == DType::bf16 || wanted.dtype == DType::f8_e4m3 ? DType::bf16 : DType::f32;
}

[[nodiscard]] inline BoxMap same_box() {
  return {"same", [](const Box& box) { return box; }};
}

}  // namespace reshard::transforms
