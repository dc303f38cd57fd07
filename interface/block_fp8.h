#pragma once

#include <cstdint>
#include <string_view>

#include <reshard/layout.h>

#include "interface/layout/geometry.h"

// In block FP8, a matrix is held as e4m3, beside a second logical tensor with a scale for each of its blocks.

namespace reshard::fp8 {

/// A block has so many rows and columns, or fewer at a matrix's edge.
constexpr std::int64_t kBlock = 128;

/// Turns a matrix's name into that of its scales.
constexpr std::string_view kScaleSuffix = "_scale_inv";

/// The blocks that `box` touches.
[[nodiscard]] inline Box blocks_of(Box box) {
  for (Interval& axis : box) {
    const std::int64_t end = ceil_div(axis.end, kBlock);
    axis = {axis.size() == 0 ? end : axis.begin / kBlock, end};
  }
  return box;
}

[[nodiscard]] inline Tensor scales_of(const Tensor& matrix) {
  return {matrix.name + std::string(kScaleSuffix), shape_of(blocks_of(whole(matrix.shape)))};
}

}  // namespace reshard::fp8
