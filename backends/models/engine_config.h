#pragma once

#include "backends/models/config.h"
#include "interface/support/json.h"

namespace reshard {

/// The keys that engines read and transformers may leave out, from the `engine_config` of the config's family.
[[nodiscard]] Json engine_config(const Config& config);

}  // namespace reshard
