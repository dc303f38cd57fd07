// This tells a checkpoint's format from the names of its files. A new format is listed in formats.cpp.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// Whether some format keeps its weights, or their index, in an entry of this name.
[[nodiscard]] bool is_checkpoint_file(std::string_view name);

/// Whether it is a trainer's own format. Nobody starts a run by writing those.
[[nodiscard]] bool is_trainer_file(std::string_view name);

/// Reads the weights that a trainer has saved directly in `folder`. Nullopt if there are none.
[[nodiscard]] std::optional<Contents> read_trainer_files(const std::filesystem::path& folder, const Config& config);

/// Whether it is of a model as the hub or an engine has it.
[[nodiscard]] bool is_model_file(std::string_view name);

/// Reads those, from a folder that has some.
[[nodiscard]] Contents read_model_files(const std::filesystem::path& folder);

}  // namespace reshard::checkpoints
