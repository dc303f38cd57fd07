// This reads the header of a safetensors file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "backends/checkpoints/common/contents.h"

namespace reshard::checkpoints {

/// A file starts with the length of its header.
constexpr std::int64_t kLengthBytes = 8;
/// The format's own limit on a header. It also bounds an index file.
constexpr std::int64_t kMaxSafetensorsHeaderBytes = 100'000'000;

/// The tensors of one file, whole, in the order of their bytes. Throws InputError if it is malformed.
[[nodiscard]] std::vector<StoredBuffer> read_safetensors_file(const std::filesystem::path& path);

/// The text under `key` in a file's `__metadata__`, if there is any.
[[nodiscard]] std::optional<std::string> read_safetensors_metadata(const InputFile& file, const char* key);

/// Naming::copied, if the file is one that reshard wrote.
[[nodiscard]] std::optional<std::string> read_copied_digests(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
