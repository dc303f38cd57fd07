#pragma once

#include <span>

#include <reshard/layout.h>

#include "backends/models/config.h"

namespace reshard {

/// This checks what it can of an architecture that has no table: its width, its vocabulary and its number of layers,
/// as far as the config and the tensors have the usual names for them. Throws InputError if they disagree.
void check_usual_sizes(const Config& config, std::span<const Tensor> tensors);

}  // namespace reshard
