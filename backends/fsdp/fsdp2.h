#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/fsdp/mesh.h"
#include "backends/models/model.h"

namespace reshard::fsdp {

/// A DTensor's `Shard(axis)` on one mesh dimension, as one rank sees it.
struct Sharding {
  std::size_t axis = 0;
  std::int64_t parts = 1;
  std::int64_t index = 0;
};

/// A `Shard`, or a `_StridedShard`: one that waits until later mesh dimensions have cut its axis into `split_factor`.
struct Placement {
  Sharding sharding;
  std::int64_t split_factor = 1;
};

/// The order in which `placements`, listed by mesh dimension, cut a tensor.
/// Throws InputError if there is none, which means that a rank holds several stripes of the tensor.
[[nodiscard]] std::vector<Sharding> in_order(std::span<const Placement> placements);

/// What is left of a tensor after each of `shardings` in turn.
[[nodiscard]] Box local_box(const Shape& shape, std::span<const Sharding> shardings);

/// `fully_shard`, over tensor parallelism if the mesh has any. A rank holds each parameter's local tensor
/// under its hub name, and all of any buffer.
[[nodiscard]] Layout fsdp2_layout(const Model& model, const Mesh& mesh);

}  // namespace reshard::fsdp
