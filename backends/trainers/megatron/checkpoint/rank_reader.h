// This reads a checkpoint in which each Megatron rank has saved its own state dict.
#pragma once

#include <filesystem>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_megatron_rank_folder(std::string_view name);

/// Megatron's `torch` format: a folder `mp_rank_*` for each rank that holds something of its own.
[[nodiscard]] Contents read_megatron_ranks(const std::filesystem::path& folder, const Config& config);

}  // namespace reshard::checkpoints
