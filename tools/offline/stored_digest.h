#pragma once

#include <optional>
#include <string>

#include <reshard/digest.h>

#include "backends/checkpoints/checkpoint.h"

// Each of these reads the weights of a checkpoint whose shards tile every tensor.

namespace reshard {

[[nodiscard]] Digest digest_of(const checkpoints::Checkpoint& checkpoint);

/// Which of its replicas differ, if any do.
[[nodiscard]] std::optional<std::string> replicas_problem(const checkpoints::Checkpoint& checkpoint);

}  // namespace reshard
