// A box is a rectangular part of a tensor, given by an interval on each axis.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace reshard {

/// The indices [begin, end) along one axis.
struct Interval {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
  auto operator<=>(const Interval&) const = default;
};

/// One interval per axis, outermost first. With no axes it is a scalar: one element.
using Box = std::vector<Interval>;

/// One size per axis, outermost first.
using Shape = std::vector<std::int64_t>;

/// For each axis, how many elements lie between neighbours in memory.
using Strides = std::vector<std::int64_t>;

/// All the elements of a tensor: {2, 3} gives rows [0, 2) and columns [0, 3).
[[nodiscard]] Box whole(const Shape& shape);

[[nodiscard]] Shape shape_of(const Box& box);

}  // namespace reshard
