#pragma once

#include <cstdint>
#include <span>

#include "backends/fsdp/mesh.h"
#include "backends/models/model.h"

namespace reshard::fsdp {

/// A DTensor's `Shard(axis)` on one mesh dimension, as one rank sees it.
struct Sharding {
  std::size_t axis = 0;
  std::int64_t parts = 1;
  std::int64_t index = 0;
};

/// What is left of a tensor after each of `shardings` in turn. `_StridedShard` is a `Shard` that comes last.
[[nodiscard]] Box local_box(const Shape& shape, std::span<const Sharding> shardings);

/// `fully_shard`, over tensor parallelism if the mesh has any. A rank holds each parameter's local tensor
/// under its hub name, and all of any buffer.
[[nodiscard]] Layout fsdp2_layout(const Model& model, const Mesh& mesh);

}  // namespace reshard::fsdp
