#pragma once

#include <filesystem>
#include <string_view>

#include "backends/checkpoints/common/contents.h"

// What transformers' save_pretrained writes: one file of whole tensors, or several and an index. It is one rank.

namespace reshard::checkpoints {

[[nodiscard]] bool is_hub_file(std::string_view name);

/// The file of `folder` to start from: its one file of weights, or its index. Throws InputError if it has both, of two
/// saves.
[[nodiscard]] std::filesystem::path choose_hub_file(const std::filesystem::path& folder);

/// Throws InputError if `path` is one of several files, and not their index.
[[nodiscard]] Contents read_hub_file(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
