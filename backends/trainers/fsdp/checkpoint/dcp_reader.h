#pragma once

#include <memory>
#include <optional>

#include "backends/checkpoints/torch/dcp.h"

namespace reshard::checkpoints {

/// This reads the model that FSDP has saved in a distributed checkpoint, with a rank for each file that holds weights.
/// Nullopt if it has other state only.
[[nodiscard]] std::optional<Contents> read_fsdp_dcp(const std::shared_ptr<const Dcp>& dcp);

}  // namespace reshard::checkpoints
