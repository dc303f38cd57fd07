#pragma once

#include <string_view>

#include "backends/models/model.h"

namespace reshard::vllm {

/// The release whose tensor names the layout uses.
constexpr std::string_view kRelease = "0.10";

struct Parallelism {
  int tp = 1;
  bool expert_parallel = false;  ///< Deal out whole experts, rather than cutting each.
};

/// What each rank holds after `load_weights`, under the names of the `sharded_state` format.
/// Throws InputError for a size that vLLM refuses.
[[nodiscard]] Layout layout(const Model& model, const Parallelism& parallelism);

}  // namespace reshard::vllm
