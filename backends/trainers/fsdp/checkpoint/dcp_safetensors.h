// This reads the shards that DCP saves as safetensors.
#pragma once

#include <filesystem>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_dcp_safetensors_file(std::string_view name);

/// What DCP's HuggingFaceStorageWriter saves with `save_distributed`, with a rank for each file. The files say where
/// each part starts, but neither a tensor's shape nor how many ranks there were. So the loss of the last rank shows
/// only against a config, and this throws InputError unless `config` is of a known family.
[[nodiscard]] Contents read_dcp_safetensors(const std::filesystem::path& folder, const Config& config);

}  // namespace reshard::checkpoints
