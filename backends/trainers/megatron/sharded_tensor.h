#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/trainers/megatron/key.h"
#include "backends/trainers/megatron/parameter.h"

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

/// The parameter that `key` names in `layer` and `expert`. A vocabulary is padded to `rows`.
/// Throws InputError if the model has none.
[[nodiscard]] Parameter parameter_for(const Model& model, const Key& key, std::int64_t layer, std::int64_t expert,
                                      std::int64_t rows);

/// Throws InputError if the model has no such parameter, or one of another shape.
[[nodiscard]] std::vector<Piece> pieces_of(const Model& model, const ShardedTensor& shard);

/// Further hub names of the parameter `key`. MTP layers share the embedding and the head in Megatron, but on the hub
/// each has its own copies, which engines load.
[[nodiscard]] std::vector<std::string> copies_of(const Model& model, const Key& key);

}  // namespace reshard::megatron
