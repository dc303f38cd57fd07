#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/trainers/megatron/parameters.h"

// This turns Megatron's records of its tensors into logical pieces, for checkpoints and running trainers alike.

namespace reshard::megatron {

/// A `ShardedTensor`, and where it lies in a buffer. It is a box of the entry `key`, which is a parameter before any
/// cut, behind an axis for layers and one for experts, each unless the key has that number.
struct ShardedTensor {
  std::string key;
  Shape shape;  ///< Of the whole entry.
  Box box;
  std::int64_t offset = 0;
  Strides strides;
};

/// What a ShardedTensor holds.
struct Held {
  std::vector<Piece> pieces;
  std::vector<std::size_t> places;  ///< Of its parameters, in the table.
};

/// Throws InputError if the model has no such parameter, or one of another shape.
[[nodiscard]] Held held_by(const Parameters& parameters, const ShardedTensor& shard);

}  // namespace reshard::megatron
