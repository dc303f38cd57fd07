#pragma once

#include <span>

#include <reshard/layout.h>

#include "backends/models/config.h"

namespace reshard {

/// For an architecture that has no family: checks the widths, depths, heads, experts and vocabulary of its language
/// model, and the sizes of its vision tower, as far as the config and the tensors have the usual names for them.
/// Layers may differ, so one that fits is enough. Throws InputError, naming a tensor or a size.
void check_usual_sizes(const Config& config, std::span<const Tensor> tensors);

}  // namespace reshard
