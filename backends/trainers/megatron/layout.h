#pragma once

#include <reshard/megatron.h>

#include "backends/models/model.h"

namespace reshard::megatron {

/// This is the layout of Megatron-Core's `GPTModel` or `HybridModel` under the local layer spec. A rank holds its
/// chunks' `state_dict()`; with virtual stages, under "model0.", "model1." and so on. Throws InputError if Megatron
/// could not cut it so.
[[nodiscard]] Layout layout(const Model& model, const Parallelism& parallelism);

}  // namespace reshard::megatron
