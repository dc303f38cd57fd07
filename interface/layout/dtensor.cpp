#include "interface/layout/dtensor.h"

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::fsdp {

std::vector<AxisSplit> in_order(std::span<const Placement> placements) {
  std::vector<AxisSplit> order;
  for (auto placement = placements.rbegin(); placement != placements.rend(); ++placement) {
    auto place = order.begin();
    std::int64_t parts = 1;
    for (; parts < placement->split_factor && place != order.end(); ++place) {
      if (place->axis == placement->split.axis) parts *= place->parts;
    }
    if (parts != placement->split_factor) {
      fail("_StridedShard(dim={}, split_factor={}) does not follow from the other placements", placement->split.axis,
           placement->split_factor);
    }
    order.insert(place, placement->split);
  }
  return order;
}

Box local_box(const Shape& shape, std::span<const AxisSplit> splits) {
  Box box = whole(shape);
  for (const auto& [axis, parts, index] : splits) box.at(axis) = chunk(box.at(axis), parts, index);
  return box;
}

}  // namespace reshard::fsdp
