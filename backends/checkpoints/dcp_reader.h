#pragma once

#include <filesystem>
#include <optional>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// The model in a distributed checkpoint, whether PyTorch or Megatron saved it, with a rank for each file that
/// holds weights. Nullopt if it has other state only.
[[nodiscard]] std::optional<Contents> read_dcp(const std::filesystem::path& folder, const Config& config);

}  // namespace reshard::checkpoints
