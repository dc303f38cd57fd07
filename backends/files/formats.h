#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "backends/files/contents.h"
#include "backends/models/config.h"

namespace reshard::files {

/// Whether some format keeps its weights, or their index, in an entry of this name.
[[nodiscard]] bool is_checkpoint_file(std::string_view name);

/// Reads the weights that are directly in `folder`, whatever their format. Nullopt if there are none.
[[nodiscard]] std::optional<Contents> read_any_format(const std::filesystem::path& folder, const Config& config);

}  // namespace reshard::files
