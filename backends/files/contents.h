#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/layout.h>

#include "interface/file.h"

namespace reshard::files {

/// Where a buffer's first byte is. It need not be aligned.
struct Place {
  std::shared_ptr<const InputFile> file;
  std::int64_t offset = 0;
};

struct StoredBuffer {
  Buffer buffer;
  Place place;
};

/// What the reader of one format found. Pieces may still name tensors as the trainer did.
struct Contents {
  std::string format;  ///< Such as "safetensors".
  std::vector<std::vector<StoredBuffer>> ranks;
};

/// The file `name` of `folder`, where the name was read from the file `named_in`.
/// Throws InputError if the name could lead out of the folder.
[[nodiscard]] std::filesystem::path file_within(const std::filesystem::path& folder, std::string_view name,
                                                const std::filesystem::path& named_in);

/// The names of a folder's entries, sorted. Throws InputError if it cannot be listed.
[[nodiscard]] std::vector<std::string> list_folder(const std::filesystem::path& folder);

}  // namespace reshard::files
