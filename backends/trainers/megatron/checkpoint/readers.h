// These read Megatron's two kinds of checkpoint.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/torch/dcp.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_megatron_rank_folder(std::string_view name);

/// Megatron's `torch` format: a folder `mp_rank_*` for each rank that holds something of its own.
[[nodiscard]] Contents read_megatron_ranks(const std::filesystem::path& folder, const Config& config);

/// The start of the key under which Megatron, from 0.19 on, saves its arguments.
constexpr std::string_view kMegatronCommonState = "common_state/";

[[nodiscard]] bool is_megatron(const Dcp& dcp);

/// Megatron's `torch_dist` format. Nullopt if it holds no weights.
[[nodiscard]] std::optional<Contents> read_megatron_dist(const std::shared_ptr<const Dcp>& dcp, const Config& config);

}  // namespace reshard::checkpoints
