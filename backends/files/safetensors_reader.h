#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "backends/files/contents.h"

namespace reshard::files {

/// The format's own limit on a header. It also bounds an index file.
constexpr std::int64_t kMaxSafetensorsHeaderBytes = 100'000'000;

/// The tensors of one file, whole, in the order of their bytes. Throws InputError if it is malformed.
[[nodiscard]] std::vector<StoredBuffer> read_safetensors_file(const std::filesystem::path& path);

/// A Hugging Face checkpoint, as one rank: `model.safetensors`, or the files that its index names.
/// Nullopt if the folder has neither.
[[nodiscard]] std::optional<Contents> read_safetensors(const std::filesystem::path& folder);

}  // namespace reshard::files
