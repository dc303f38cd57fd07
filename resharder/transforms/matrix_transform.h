#pragma once

#include <optional>
#include <vector>

#include "interface/quant_scheme.h"
#include "resharder/plan/proof.h"

namespace reshard {

/// What is done to one matrix on its way: it is given its addend or dequantised, merged with its adapter and
/// quantised, in that order. For an addend alone, a vector or a scalar counts as a matrix of one row. Tensors are known
/// by their numbers in the source.
struct MatrixTransform {
  struct Adapter {
    int a = 0;
    int b = 0;
    int scale = 0;
    std::int64_t rank = 0;
  };

  int matrix = 0;
  std::optional<int> scales = {};  ///< If it is dequantised.
  std::optional<Adapter> adapter = {};
  bool is_quantized = false;
  DType dtype = DType::f32;  ///< That it is sent in.
};

/// Compares the layouts, and lists the matrices among `only` that need one or more of these:
///  - adding, if a piece of the source has an addend;
///  - dequantising, if the source has codes and scales, and the target holds it wider or there is an adapter;
///  - merging, if the source has a LoRA adapter that the target has no place for;
///  - quantising, if the target has codes and scales, and the source does not or has been dequantised.
/// Throws InputError, naming the tensor, for one that cannot be served.
[[nodiscard]] std::vector<MatrixTransform> find_matrix_transforms(const Layout& source, const Layout& target,
                                                                  const Subset& only, const QuantScheme& scheme);

}  // namespace reshard
