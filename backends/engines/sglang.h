// This gives the layout of an SGLang engine.
#pragma once

#include <optional>

#include "backends/models/model.h"

namespace reshard::sglang {

/// `tp` counts all the ranks of a stage. `dp` and `ep` divide it, and add none.
struct Parallelism {
  int tp = 1;
  int pp = 1;
  int dp = 1;  ///< Copies of the attention and the embedding, each cut tp / dp ways.
  int ep = 1;  ///< Blocks of routed experts, each cut tp / ep ways.
  /// Whether the shared expert is one more slot among the routed. The default is SGLang's on an NVIDIA GPU.
  std::optional<bool> fuse_shared;
};

/// What each rank of SGLang 1.0 holds after `load_weights`, under the names of the `sharded_state` format.
/// Throws InputError for a model or size that SGLang refuses, or would load only in part.
[[nodiscard]] Layout layout(const Model& model, const Parallelism& parallelism);

}  // namespace reshard::sglang
