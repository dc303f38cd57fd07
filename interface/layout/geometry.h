// These functions do arithmetic on shapes, intervals and boxes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <reshard/box.h>

namespace reshard {

/// Bounds on every tensor and buffer, far above any model's. They keep byte counts clear of overflow.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
constexpr std::size_t kMaxAxes = 16;

[[nodiscard]] constexpr std::int64_t ceil_div(std::int64_t n, std::int64_t divisor) {
  return (n + divisor - 1) / divisor;
}

[[nodiscard]] constexpr std::int64_t round_up(std::int64_t n, std::int64_t multiple) {
  return ceil_div(n, multiple) * multiple;
}

/// Throws InputError if a size is negative, or the shape exceeds the bounds above.
[[nodiscard]] std::int64_t element_count(const Shape& shape);
[[nodiscard]] std::int64_t element_count(const Box& box);

/// Part `index` of `range` as torch.chunk cuts it: 9 over 4 is 3, 3, 3, 0.
[[nodiscard]] Interval chunk(Interval range, std::int64_t parts, std::int64_t index);

/// The shared indices. If there are none, the result has a size of 0.
[[nodiscard]] Interval intersect(Interval a, Interval b);

/// The elements in both boxes, which have equally many axes; nullopt if there are none.
[[nodiscard]] std::optional<Box> intersect(const Box& a, const Box& b);

/// Whether `inner` is a well-formed box, perhaps empty, within `outer`.
[[nodiscard]] bool contains(const Box& outer, const Box& inner);

/// Removes `cut` from a set of disjoint boxes, and returns how many elements that took away.
std::int64_t subtract(std::vector<Box>& boxes, const Box& cut);

/// The elements numbered `range` when `box` is read row-major, as boxes in that order.
/// Of a matrix these are at most three: a row's tail, whole rows, and a row's head.
[[nodiscard]] std::vector<Box> flat_range(const Box& box, Interval range);

[[nodiscard]] Strides row_major(const Shape& shape);

/// How many elements after the first corner of `outer` the first corner of `inner` lies.
[[nodiscard]] std::int64_t offset_within(const Box& outer, const Strides& strides, const Box& inner);

/// "[0:3, 4:8]"
[[nodiscard]] std::string to_string(const Box& box);
/// "[3, 4]"
[[nodiscard]] std::string to_string(const Shape& shape);

}  // namespace reshard
