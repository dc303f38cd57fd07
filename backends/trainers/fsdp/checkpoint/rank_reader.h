// This reads a checkpoint in which each FSDP rank has saved its own state dict.
#pragma once

#include <filesystem>
#include <string_view>

#include "backends/checkpoints/common/contents.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_fsdp_rank_file(std::string_view name);

/// The state dict of each FSDP rank, in the files `model_world_size_W_rank_R.pt` that verl writes.
[[nodiscard]] Contents read_fsdp(const std::filesystem::path& folder);

}  // namespace reshard::checkpoints
