#include "interface/layout/geometry.h"

#include <algorithm>

#include <fmt/format.h>

#include "interface/support/fail.h"

namespace reshard {
namespace {

bool overlap(const Box& a, const Box& b) {
  return std::ranges::equal(a, b, [](Interval x, Interval y) { return intersect(x, y).size() > 0; });
}

/// Appends `range` of `box`, whose axes before `axis` are already narrowed to one index.
void append_flat_range(Box box, std::size_t axis, Interval range, std::vector<Box>& boxes) {
  if (range.size() <= 0) return;
  const std::int64_t elements = element_count(box);
  if (range.size() == elements) {
    boxes.push_back(std::move(box));
    return;
  }
  const std::int64_t row = elements / box[axis].size();
  const std::int64_t origin = box[axis].begin;
  while (range.size() > 0) {
    const std::int64_t index = range.begin / row;
    const std::int64_t skipped = range.begin % row;
    const std::int64_t whole_rows = skipped == 0 ? range.size() / row : 0;
    const std::int64_t taken = whole_rows > 0 ? whole_rows * row : std::min(row - skipped, range.size());
    box[axis] = {origin + index, origin + index + std::max<std::int64_t>(whole_rows, 1)};
    append_flat_range(box, axis + 1, {skipped, skipped + taken}, boxes);
    range.begin += taken;
  }
}

}  // namespace

Box whole(const Shape& shape) {
  Box box(shape.size());
  std::ranges::transform(shape, box.begin(), [](std::int64_t size) { return Interval{0, size}; });
  return box;
}

Shape shape_of(const Box& box) {
  Shape shape(box.size());
  std::ranges::transform(box, shape.begin(), &Interval::size);
  return shape;
}

std::int64_t element_count(const Shape& shape) {
  if (shape.size() > kMaxAxes) fail("a shape has {} axes, and the limit is {}", shape.size(), kMaxAxes);
  // Empty axes are left out of the bound, so that the strides of an empty tensor are bounded too.
  std::int64_t bound = 1;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || size > kMaxElements / bound) fail("the shape {} is negative or too large", to_string(shape));
    bound *= std::max<std::int64_t>(size, 1);
    count *= size;
  }
  return count;
}

std::int64_t element_count(const Box& box) {
  std::int64_t count = 1;
  for (const Interval& axis : box) count *= axis.size();
  return count;
}

Interval chunk(Interval range, std::int64_t parts, std::int64_t index) {
  const std::int64_t size = ceil_div(range.size(), parts);
  return {std::min(range.begin + index * size, range.end), std::min(range.begin + (index + 1) * size, range.end)};
}

Interval intersect(Interval a, Interval b) {
  const std::int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  if (!overlap(a, b)) return std::nullopt;
  Box shared(a.size());
  for (std::size_t axis = 0; axis < a.size(); ++axis) shared[axis] = intersect(a[axis], b[axis]);
  return shared;
}

bool contains(const Box& outer, const Box& inner) {
  return std::ranges::equal(outer, inner, [](Interval out, Interval in) {
    return out.begin <= in.begin && in.begin <= in.end && in.end <= out.end;
  });
}

std::int64_t subtract(std::vector<Box>& boxes, const Box& cut) {
  const auto hit = std::partition(boxes.begin(), boxes.end(), [&](const Box& box) { return !overlap(box, cut); });
  std::vector<Box> broken(std::make_move_iterator(hit), std::make_move_iterator(boxes.end()));
  boxes.erase(hit, boxes.end());

  std::int64_t removed = 0;
  for (Box& rest : broken) {
    // Peel off what lies on either side of the cut, one axis at a time.
    for (std::size_t axis = 0; axis < rest.size(); ++axis) {
      const Interval inside = intersect(rest[axis], cut[axis]);
      for (const Interval side : {Interval{rest[axis].begin, inside.begin}, Interval{inside.end, rest[axis].end}}) {
        if (side.size() > 0) boxes.emplace_back(rest)[axis] = side;
      }
      rest[axis] = inside;
    }
    removed += element_count(rest);
  }
  return removed;
}

std::vector<Box> flat_range(const Box& box, Interval range) {
  std::vector<Box> boxes;
  append_flat_range(box, 0, range, boxes);
  return boxes;
}

Strides row_major(const Shape& shape) {
  Strides strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

std::int64_t offset_within(const Box& outer, const Strides& strides, const Box& inner) {
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < outer.size(); ++axis) {
    offset += (inner[axis].begin - outer[axis].begin) * strides[axis];
  }
  return offset;
}

std::string to_string(const Box& box) {
  std::vector<std::string> axes;
  for (const Interval& axis : box) axes.push_back(fmt::format("{}:{}", axis.begin, axis.end));
  return fmt::format("[{}]", fmt::join(axes, ", "));
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace reshard
