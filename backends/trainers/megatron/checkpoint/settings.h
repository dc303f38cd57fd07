// These read the settings that a Megatron checkpoint was trained with.
#pragma once

#include <filesystem>

#include "backends/checkpoints/torch/pickle.h"
#include "backends/trainers/megatron/settings.h"

namespace reshard::checkpoints {

/// From the `args` of a state that Megatron saved in `file`; none if it has none.
[[nodiscard]] megatron::Settings megatron_settings_of(Value state, const std::filesystem::path& file);

/// From what verl and Megatron-Bridge save instead, in or near `folder`; none if there is nothing.
[[nodiscard]] megatron::Settings megatron_settings_near(const std::filesystem::path& folder);

}  // namespace reshard::checkpoints
