#pragma once

#include "backends/devices/cpu/copy_digester.h"
#include "backends/devices/cpu/kernels/copy.h"
#include "backends/devices/cpu/kernels/tile.h"

namespace reshard {

/// Follows one formula, a tile at a time.
class FormulaEvaluator {
 public:
  /// `formula` is one of the `buffer`'s, and `input` is where the buffer's input is. It keeps references to all.
  FormulaEvaluator(const Formula& formula, const ComputedBuffer& buffer, const Location& input)
      : formula_(formula), buffer_(buffer), input_(input) {}

  /// Fills a tile with the result, which it shows to `digester` in order, while that is in the cache.
  /// Throws InputError, with the tensor's name, if a value overflows.
  void make(const Tile& to, Stores stores, CopyDigester& digester) const;
  /// Writes the maxima of one `row` of blocks to the workspace.
  void find_maxima(std::int64_t row) const;

 private:
  [[nodiscard]] const float* operand(std::int64_t first) const {
    return reinterpret_cast<const float*>(buffer_.workspace + first);
  }
  [[nodiscard]] const float* of_block(std::int64_t first, std::int64_t row, std::int64_t column) const {
    return operand(first) + formula_.blocks.number_of(row, column);
  }
  /// Null unless the CPU can read the held elements of `rect` in place, as `dtype`.
  [[nodiscard]] Tile in_place(const Rect& rect, DType dtype) const;

  // These take tiles of at most kTileElements.
  void copy_held(const Tile& to) const;
  void decode(const Tile& to) const;        ///< To aligned fp32.
  void add_constant(const Tile& to) const;  ///< Likewise.
  void add_adapter(const Tile& to) const;   ///< Likewise.
  template <int kCount>
  void add_to_columns(const Tile& to, std::int64_t column) const;
  /// Returns false if some value that it has worked out is not finite in the tile's type.
  bool make_values(const Tile& to) const;
  void refuse_overflow(const Tile& made) const;
  [[nodiscard]] bool has_finite_operands(std::int64_t row, std::int64_t column) const;
  void make_scales(const Tile& to) const;

  void make_codes(const Tile& to, Stores stores, CopyDigester& digester) const;
  template <class Use>
  void visit_as_bf16(const Rect& rect, Use use) const;

  const Formula& formula_;
  const ComputedBuffer& buffer_;
  const Location& input_;
};

}  // namespace reshard
