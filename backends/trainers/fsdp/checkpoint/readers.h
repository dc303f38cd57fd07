// These read the three kinds of checkpoint that FSDP trainers save.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/torch/dcp.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_fsdp_rank_file(std::string_view name);

/// The state dict of each FSDP rank, in the files `model_world_size_W_rank_R.pt` that verl writes.
[[nodiscard]] std::optional<Contents> read_fsdp(const std::filesystem::path& folder, const Config& config);

/// The model that FSDP has saved in a distributed checkpoint, with a rank for each file that holds weights.
/// Nullopt if it has other state only.
[[nodiscard]] std::optional<Contents> read_fsdp_dcp(const std::shared_ptr<const Dcp>& dcp);

[[nodiscard]] bool is_dcp_safetensors_file(std::string_view name);

/// What DCP's HuggingFaceStorageWriter saves with `save_distributed`, with a rank for each file. The files say where
/// each part starts, but neither a tensor's shape nor how many ranks there were. So the loss of the last rank shows
/// only against a config, and this throws InputError unless `config` is of a known family.
[[nodiscard]] std::optional<Contents> read_dcp_safetensors(const std::filesystem::path& folder, const Config& config);

}  // namespace reshard::checkpoints
