#pragma once

#include <cstdint>
#include <vector>

#include "interface/layout/tables.h"

// A DTensor does not store which of its elements a rank holds. This works that out from its placements, for running
// trainers and for checkpoints alike.

namespace reshard::dtensor {

/// A `Shard(axis)` on a mesh dimension of `parts` ranks, as the one at `index` sees it. With a `split_factor` it is a
/// `_StridedShard`: a chunk of each of so many blocks, such as of gate and of up.
struct Placement {
  std::size_t axis = 0;
  std::int64_t parts = 1;
  std::int64_t index = 0;
  std::int64_t split_factor = 1;
};

/// The elements of a DTensor that one rank holds.
class LocalShard {
 public:
  /// `placements` are in the order in which they cut, without any `Replicate`. FSDP2 means by its own `_StridedShard`
  /// that it cuts last, which comes to the same only where the cuts are nearly even.
  LocalShard(const Shape& shape, std::vector<Placement> placements, bool under_fsdp2 = false);

  /// Of the rank's local tensor.
  [[nodiscard]] Shape shape() const;

  /// All that it holds. Throws InputError if that is several stripes.
  [[nodiscard]] Box box() const;

  /// Where the elements `range` of the local tensor, counted row-major, belong. The first lies at `offset` of a buffer.
  /// Unless the range is all of them, `strides` must be row-major.
  [[nodiscard]] std::vector<Slice> slices(Interval range, std::int64_t offset, const Strides& strides) const;

 private:
  std::vector<std::vector<Interval>> runs_;  ///< For each axis, the indices in the whole tensor, in the local order.
};

}  // namespace reshard::dtensor
