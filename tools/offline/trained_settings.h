// A run's config differs from its base's in what training changed, and in how another transformers spells things.
// This keeps the first, in the base's spelling, since engines and older releases read the base.
#pragma once

#include <string>
#include <vector>

#include "backends/models/config.h"

namespace reshard {

/// Whether `run` describes only the language model of `base`.
[[nodiscard]] bool is_text_only(const Config& run, const Config& base);

/// `base`, with the settings that `run` has otherwise. Adds a line to `notes` for each.
[[nodiscard]] Config with_trained_settings(const Config& base, const Config& run, std::vector<std::string>& notes);

/// The same for a generation_config.json.
[[nodiscard]] Config with_trained_generation(const Config& base, const Config& run, std::vector<std::string>& notes);

}  // namespace reshard
