#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "backends/files/contents.h"

namespace reshard::files {

/// The format's own limit on a header. It also bounds an index file.
constexpr std::int64_t kMaxSafetensorsHeaderBytes = 100'000'000;

/// The tensors of one file, whole, in the order of their bytes. Throws InputError if it is malformed.
[[nodiscard]] std::vector<StoredBuffer> read_safetensors_file(const std::filesystem::path& path);

}  // namespace reshard::files
