// This gives the layout of a vLLM engine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/models/model.h"

namespace reshard::vllm {

/// Whose tensor names a layout uses.
enum class Release : std::uint8_t { v0_10, v0_35 };

/// Ranks are numbered with tp innermost, then pp, then dp.
struct Parallelism {
  int tp = 1;
  int pp = 1;
  int dp = 1;
  bool expert_parallel = false;  ///< Divide whole experts among tp x dp ranks, rather than cutting each.
  Release release = Release::v0_35;
};

/// What each rank holds after `load_weights`, under the names of the `sharded_state` format.
/// Throws InputError for a size that vLLM refuses.
[[nodiscard]] Layout layout(const Model& model, const Parallelism& parallelism);

/// For each pipeline stage, the scales of the KV cache. They are no weights, but `sharded_state` wants them, as ones.
/// A model `in_fp8` may have a second set.
[[nodiscard]] std::vector<std::vector<std::string>> cache_scales(const Model& model, const Parallelism& parallelism,
                                                                 bool in_fp8);

}  // namespace reshard::vllm
