#pragma once

#include <filesystem>
#include <string_view>

#include "backends/files/contents.h"

// What transformers' save_pretrained writes: one file of whole tensors, or several and an index. It is one rank.

namespace reshard::files {

[[nodiscard]] bool is_safetensors_file(std::string_view name);
[[nodiscard]] Contents read_safetensors(const std::filesystem::path& folder);

[[nodiscard]] bool is_bin_file(std::string_view name);
[[nodiscard]] Contents read_bin(const std::filesystem::path& folder);

}  // namespace reshard::files
