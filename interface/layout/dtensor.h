#pragma once

#include <span>
#include <vector>

#include <reshard/box.h>

namespace reshard::fsdp {

/// A DTensor's `Shard(axis)` on one mesh dimension, as one rank sees it.
struct AxisSplit {
  std::size_t axis = 0;
  std::int64_t parts = 1;
  std::int64_t index = 0;
};

/// A `Shard`, or a `_StridedShard`: one that waits until later mesh dimensions have cut its axis into `split_factor`.
struct Placement {
  AxisSplit split;
  std::int64_t split_factor = 1;
};

/// The order in which `placements`, listed by mesh dimension, cut a tensor.
/// Throws InputError if there is none, which means that a rank holds several stripes of the tensor.
[[nodiscard]] std::vector<AxisSplit> in_order(std::span<const Placement> placements);

/// What is left of a tensor after each of `splits` in turn.
[[nodiscard]] Box local_box(const Shape& shape, std::span<const AxisSplit> splits);

}  // namespace reshard::fsdp
