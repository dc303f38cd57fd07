#pragma once

#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/trainers/megatron/sharded_tensor.h"

// This is what the readers of Megatron's two formats have in common.

namespace reshard::checkpoints {

/// `stored`, whose pieces are those of the parameter `key`, under each name that it has on the hub.
[[nodiscard]] std::vector<StoredBuffer> with_copies(const Model& model, const megatron::Key& key, StoredBuffer stored);

}  // namespace reshard::checkpoints
