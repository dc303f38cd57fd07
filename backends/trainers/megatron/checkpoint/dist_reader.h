// This reads Megatron's distributed checkpoints.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "backends/checkpoints/torch/dcp.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// The start of the key under which Megatron, from 0.19 on, saves its arguments.
constexpr std::string_view kMegatronCommonState = "common_state/";

[[nodiscard]] bool is_megatron(const Dcp& dcp);

/// Megatron's `torch_dist` format. Nullopt if it holds no weights.
[[nodiscard]] std::optional<Contents> read_megatron_dist(const std::shared_ptr<const Dcp>& dcp, const Config& config);

}  // namespace reshard::checkpoints
