#pragma once

#include <span>

#include <reshard/layout.h>

#include "backends/models/config.h"

namespace reshard {

/// For an architecture that has no family: checks the number of experts, the widths of MLPs and the heads, as far as
/// the config and the tensors have the usual names for them. Layers may differ, so one that fits is enough.
/// Throws InputError, naming a tensor and a key.
void check_usual_layers(const Config& config, std::span<const Tensor> tensors);

}  // namespace reshard
