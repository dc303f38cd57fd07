#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include <reshard/source.h>

namespace reshard {

/// This opens a checkpoint folder of any format that reshard reads, and returns a source for each of its ranks.
/// Tensors are read from disk during an update. Throws InputError if the checkpoint is damaged or incomplete.
[[nodiscard]] std::vector<std::unique_ptr<ShardSource>> open_checkpoint(const std::filesystem::path& folder);

}  // namespace reshard
