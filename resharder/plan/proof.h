#pragma once

#include <optional>
#include <string>
#include <vector>

#include "interface/layout/tensor_index.h"

// This is the proof that an update writes every target element exactly once. It has three parts:
//   1. pieces and padding tile each target buffer, so each element belongs to one of them;
//   2. a tensor's distinct source boxes tile it, so each element of a piece has one source;
//   3. the target holds all of every source tensor, so nothing is dropped unseen.
// Each function throws InputError, naming the tensor or buffer at fault.

namespace reshard {

/// The names of the tensors that an update covers, or nullopt for all.
using Subset = std::optional<std::vector<std::string>>;

/// Short, and the same for the same names in any order.
[[nodiscard]] std::string describe(const Subset& subset);

constexpr int kNotCovered = -1;

/// Proves all three. Returns, for each target tensor, the source's number for it or kNotCovered.
[[nodiscard]] std::vector<int> prove(const TensorIndex& source, const TensorIndex& target, const Subset& subset);

/// Part 2 alone, for every tensor: the layout holds a whole model.
void prove_complete(const TensorIndex& source);

}  // namespace reshard
