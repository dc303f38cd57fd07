#pragma once

#include <vector>

#include "backends/models/fusions.h"

namespace reshard {

/// The model's weights as transformers 5 holds them, in its order, with each layer's experts stacked. Layers keep the
/// prefixes that they have on the hub. Throws InputError if it does more to them than that, or it is not known how.
[[nodiscard]] std::vector<FusedParameter> stacked_parameters(const Model& model);

}  // namespace reshard
