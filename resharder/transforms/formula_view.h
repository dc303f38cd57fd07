#pragma once

#include "backends/devices/cpu/kernels/output_writer.h"
#include "backends/devices/cpu/kernels/tile.h"
#include "interface/device.h"
#include "resharder/transforms/workspace.h"

namespace reshard::transforms {

/// Where one of a trainer's buffers is during an update.
struct BufferLocation {
  Location location;
  bool is_on_gpu = false;
};

/// One box of a matrix that a rank in this process holds, and what is made of it.
class FormulaView {
 public:
  /// It keeps a reference to `held` and to `workspace`.
  FormulaView(const Formula& formula, const BufferLocation& held, const Workspace& workspace)
      : formula_(formula), held_(&held), workspace_(&workspace) {}

  [[nodiscard]] const Formula& formula() const { return formula_; }
  [[nodiscard]] const Rect& rect() const { return formula_.rect; }
  [[nodiscard]] FormulaView with(const Formula& formula) const { return {formula, *held_, *workspace_}; }

  [[nodiscard]] bool is_on_gpu() const { return held_->is_on_gpu; }
  /// For the GPU to follow.
  [[nodiscard]] PlacedFormula placed(std::int64_t first) const;

  // The CPU follows the formula in these two, which several threads may call at once.

  /// Fills a tile with the result. Throws InputError, with the name of the `tensor`, if a value overflows.
  void make(const Tile& to, OutputWriter& writer, std::string_view tensor) const;
  /// The largest magnitude of the values, as bf16, in some `columns` of blocks in one `row` of them.
  void find_maxima(std::int64_t row, Interval columns, std::uint16_t* maxima) const;

  /// The elements that it has in `blocks`.
  [[nodiscard]] Rect part_in(const Rect& blocks) const;

 private:
  [[nodiscard]] const float* of_block(std::int64_t operand, std::int64_t row, std::int64_t column) const;
  /// Null unless the CPU can read the held elements of `rect` in place, as `dtype`.
  [[nodiscard]] Tile in_place(const Rect& rect, DType dtype) const;

  // These take tiles of at most kTileElements.
  void copy_held(const Tile& to) const;
  void decode(const Tile& to) const;       ///< To aligned fp32.
  void add_adapter(const Tile& to) const;  ///< Likewise.
  /// Returns false if some value that it has worked out is not finite in the tile's type.
  bool make_values(const Tile& to) const;
  void refuse_overflow(const Tile& made, std::string_view tensor) const;
  [[nodiscard]] bool has_finite_operands(std::int64_t row, std::int64_t column) const;
  void make_scales(const Tile& to) const;

  void make_codes(const Tile& to, OutputWriter& writer) const;
  template <class Use>
  void visit_as_bf16(const Rect& rect, Use use) const;

  Formula formula_;
  const BufferLocation* held_;
  const Workspace* workspace_;
};

}  // namespace reshard::transforms
