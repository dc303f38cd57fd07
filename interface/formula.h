#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <reshard/box.h>

#include "interface/copy.h"

// How a box of a transformed matrix is worked out from the same box of the trainer's. It is plain data, which the CPU
// and the GPU both follow, to the same bits.

namespace reshard {

/// A box of a matrix, kept off the heap.
struct Rect {
  Interval rows;
  Interval columns;

  [[nodiscard]] static Rect of(const Box& box) { return {box[0], box[1]}; }
  [[nodiscard]] Box box() const { return {rows, columns}; }
  [[nodiscard]] constexpr std::int64_t elements() const { return rows.size() * columns.size(); }
  /// Counted row-major.
  [[nodiscard]] constexpr std::int64_t number_of(std::int64_t row, std::int64_t column) const {
    return (row - rows.begin) * columns.size() + (column - columns.begin);
  }
};

/// An element's *value* is what is held, plus its addend, times its block's scale, plus the adapter's change. The first
/// sum is rounded to the type that is held, and each other product and sum to fp32. The *operands* are row-major arrays
/// of fp32, and are named by their first byte in the *workspace*, which is the host memory for all that is small in a
/// connection's transforms.
struct Formula {
  static constexpr std::int64_t kNone = -1;

  enum class Result : std::uint8_t {
    values,
    codes,   ///< Of e4m3: each value, rounded to bf16, times its block's multiplier.
    scales,  ///< The inverse of each multiplier. Then `rect` counts blocks.
  };

  /// The change is `scale` times a sum over the rank, in order, of B times A.
  struct Adapter {
    std::int64_t b = kNone;  ///< The rows of `rect`.
    std::int64_t a = kNone;  ///< All of it.
    std::int64_t scale = kNone;
    std::int64_t rank = 0;
    std::int64_t width = 0;  ///< Of A.
  };

  Rect rect;
  Rect blocks;     ///< Those that the held box touches. Scales, maxima and multipliers are for these.
  Copy::End held;  ///< Its first corner, in its buffer's input.
  float addend = 0;
  std::int64_t scales = kNone;
  Adapter adapter = {};
  std::int64_t maxima = kNone;  ///< Where the largest magnitude of its values in each block is to go, as bf16.
  std::int64_t multipliers = kNone;
  Result result = Result::values;

  [[nodiscard]] constexpr bool leaves_values_as_held() const {
    return addend == 0 && scales == kNone && adapter.rank == 0;
  }

  /// Where an element is held, in bytes.
  [[nodiscard]] constexpr std::int64_t byte_of(std::int64_t row, std::int64_t column) const {
    return held.offset + (row - rect.rows.begin) * held.row_stride + (column - rect.columns.begin) * held.column_stride;
  }
};

/// A buffer that has no memory. A device works out its bytes whenever a copy reads them.
struct ComputedBuffer {
  std::string tensor;  ///< For errors.
  DType dtype = DType::f32;
  std::vector<Formula> formulas;  ///< Their results, each row-major, lie end to end. There is at least one.
  std::int32_t number = 0;
  std::int32_t input = 0;          ///< The number of the buffer that they read, which is a lower one.
  std::byte* workspace = nullptr;  ///< From Device::open_workspace().

  [[nodiscard]] bool has_codes() const { return formulas.front().result == Formula::Result::codes; }
};

}  // namespace reshard
