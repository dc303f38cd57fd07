#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "interface/formula.h"

namespace reshard {

/// A Rect in memory, with no gaps within a row. It need not be aligned.
struct Tile {
  Rect rect;
  DType dtype = DType::f32;
  std::byte* first = nullptr;
  std::int64_t stride = 0;  ///< Between rows, in bytes.

  /// `rect` with no gaps at all.
  [[nodiscard]] static Tile packed(const Rect& rect, DType dtype, void* first) {
    return {rect, dtype, static_cast<std::byte*>(first), rect.columns.size() * size_of(dtype)};
  }

  [[nodiscard]] std::byte* row(std::int64_t index) const { return first + (index - rect.rows.begin) * stride; }

  [[nodiscard]] Tile part(const Rect& inner) const {
    return {inner, dtype, row(inner.rows.begin) + (inner.columns.begin - rect.columns.begin) * size_of(dtype), stride};
  }
};

/// So many elements stay in a core's own cache, and fit on its stack.
constexpr std::int64_t kTileElements = 1 << 15;

/// Cuts `range` at the multiples of `step`.
template <class Visit>
void for_each_step(Interval range, std::int64_t step, Visit visit) {
  for (std::int64_t at = range.begin; at < range.end;) {
    const Interval part{at, std::min(range.end, (at / step + 1) * step)};
    visit(part);
    at = part.end;
  }
}

/// Cuts `rect` into parts of at most kTileElements, in the order of its rows.
template <class Visit>
void for_each_tile(const Rect& rect, Visit visit) {
  const std::int64_t height = std::max<std::int64_t>(kTileElements / rect.columns.size(), 1);
  for (std::int64_t row = rect.rows.begin; row < rect.rows.end; row += height) {
    for (std::int64_t column = rect.columns.begin; column < rect.columns.end; column += kTileElements) {
      visit(Rect{{row, std::min(rect.rows.end, row + height)},
                 {column, std::min(rect.columns.end, column + kTileElements)}});
    }
  }
}

}  // namespace reshard
