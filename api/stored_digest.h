#pragma once

#include <optional>
#include <string>

#include <reshard/digest.h>

#include "backends/files/checkpoint.h"

// Each of these reads the weights of a checkpoint whose shards tile every tensor.

namespace reshard {

[[nodiscard]] Digest digest_of(const files::Checkpoint& checkpoint);

/// Which of its replicas differ, if any do.
[[nodiscard]] std::optional<std::string> replicas_problem(const files::Checkpoint& checkpoint);

}  // namespace reshard
