#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <reshard/layout.h>

#include "interface/layout/geometry.h"
#include "interface/support/small_floats.h"

namespace reshard {

/// How a matrix is quantised: it is held as codes, beside a second logical tensor with a scale for each of its blocks.
/// Transforms are planned from this alone. Each device has the encoder, in its kernels/quantize.
struct QuantScheme {
  std::array<std::int64_t, 2> block;  ///< Its rows and columns. There are fewer at a matrix's edge.
  DType code_type;
  DType scale_type;
  std::string_view scale_suffix;  ///< Turns a matrix's name into that of its scales.
  /// What a block's values are multiplied by, given their largest magnitude. Its scale is the inverse.
  float (*multiplier)(float largest);
  float (*power_of_two_multiplier)(float largest);

  /// The blocks that `box` touches.
  [[nodiscard]] Box blocks_of(const Box& box) const {
    return along_axes(box, [](Interval some, std::int64_t size) {
      return Interval{some.size() == 0 ? ceil_div(some.end, size) : some.begin / size, ceil_div(some.end, size)};
    });
  }

  [[nodiscard]] Box blocks_that_begin_in(const Box& box) const {
    return along_axes(box, [](Interval some, std::int64_t size) {
      return Interval{ceil_div(some.begin, size), ceil_div(some.end, size)};
    });
  }

  /// The elements of some `blocks`, as if none lay at an edge.
  [[nodiscard]] Box elements_of(const Box& blocks) const {
    return along_axes(blocks, [](Interval some, std::int64_t size) {
      return Interval{some.begin * size, some.end * size};
    });
  }

  [[nodiscard]] Tensor scales_of(const Tensor& matrix) const {
    return {matrix.name + std::string(scale_suffix), shape_of(blocks_of(whole(matrix.shape)))};
  }

 private:
  /// Any further axes count as columns, so that any tensor can be asked for the name of its scales.
  [[nodiscard]] Box along_axes(Box box, Interval (*convert)(Interval, std::int64_t)) const {
    for (std::size_t axis = 0; axis < box.size(); ++axis) box[axis] = convert(box[axis], block[axis == 0 ? 0 : 1]);
    return box;
  }
};

inline constexpr QuantScheme kBlockFp8{.block = {128, 128},
                                       .code_type = DType::f8_e4m3,
                                       .scale_type = DType::f32,
                                       .scale_suffix = "_scale_inv",
                                       .multiplier = fp8::multiplier,
                                       .power_of_two_multiplier = fp8::power_of_two_multiplier};

namespace fp8 {

/// The side of a block, as a plain number for kernels.
constexpr std::int64_t kBlock = kBlockFp8.block[0];
static_assert(kBlock == kBlockFp8.block[1]);

}  // namespace fp8
}  // namespace reshard
