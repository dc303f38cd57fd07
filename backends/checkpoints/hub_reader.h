#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "backends/checkpoints/common/contents.h"

// This reads what transformers' save_pretrained writes: one file of whole tensors, or several and an index. It is one
// rank.

namespace reshard::checkpoints {

[[nodiscard]] bool is_hub_file(std::string_view name);
[[nodiscard]] bool is_hub_format(std::string_view format);

/// The file of `folder` to start from: its one file of weights, or its index. Throws InputError if it has both, of two
/// saves.
[[nodiscard]] std::filesystem::path choose_hub_file(const std::filesystem::path& folder);

/// The files or indices beside the chosen one that may be of another save. Those that torch.save has written since
/// PyTorch 1.6 count, and not a stale index, a Git LFS pointer or an older file, all of which downloads have.
[[nodiscard]] std::vector<std::filesystem::path> list_other_hub_files(const std::filesystem::path& folder);

/// Throws InputError if `path` is one of several files, and not their index.
[[nodiscard]] Contents read_hub_file(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
