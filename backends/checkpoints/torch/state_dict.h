#pragma once

#include <filesystem>
#include <vector>

#include "backends/checkpoints/common/contents.h"

namespace reshard::checkpoints {

/// This reads the tensors of a state dict that torch.save wrote: all of a plain tensor, and the saving rank's own part
/// of a DTensor or a ShardedTensor. Throws InputError, naming the file and the tensor.
[[nodiscard]] std::vector<StoredBuffer> read_state_dict(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
