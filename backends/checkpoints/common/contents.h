// The reader of each format returns these types, and uses these helpers for files and folders.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/layout.h>

#include "interface/support/file.h"

namespace reshard::checkpoints {

/// Kimi-K2 has about 140,000 tensors, with the scales of its FP8 weights.
constexpr std::size_t kMaxTensors = std::size_t{1} << 20;

/// Where a buffer's first byte is. It need not be aligned.
struct Place {
  std::shared_ptr<const InputFile> file;
  std::int64_t offset = 0;
  std::optional<float> value = {};  ///< Of an F32 scalar that follows from the file, and is not stored in it.
};

struct StoredBuffer {
  Buffer buffer;
  Place place;
  /// Why the tensor `buffer.name` cannot be read, if so. That is an error unless the tensor is excluded.
  std::string refusal = {};
};

/// What the reader of one format found. Pieces may still name tensors as the trainer did.
struct Contents {
  std::string format;  ///< Such as "safetensors".
  int ranks = 1;
  /// Ranks are read one at a time, since all of them at once may take gigabytes to describe.
  std::function<std::vector<StoredBuffer>(int rank)> read;
  bool is_state_dict = false;  ///< Whether it is a model's as it was in memory.
  /// All of them, if rank 0 may lack some.
  std::vector<Tensor> tensors = {};
};

/// Appends the buffers that `read` returns for the tensor `name` of `file`; if it throws InputError, a refusal.
void read_or_refuse(std::vector<StoredBuffer>& buffers, const std::filesystem::path& file, const std::string& name,
                    const std::function<std::vector<StoredBuffer>()>& read);

/// The box of `sizes` at `offsets`. Throws InputError unless it lies within `shape`.
[[nodiscard]] Box box_within(const Shape& shape, const Shape& offsets, const Shape& sizes);

/// The file `name` of `folder`, where the name was read from the file `named_in`.
/// Throws InputError if the name could lead out of the folder.
[[nodiscard]] std::filesystem::path file_within(const std::filesystem::path& folder, std::string_view name,
                                                const std::filesystem::path& named_in);

/// The names of a folder's entries, sorted. Throws InputError if it cannot be listed.
[[nodiscard]] std::vector<std::string> list_folder(const std::filesystem::path& folder);

/// An absolute path whose filename() is the folder's own name, even for "." or "a/".
[[nodiscard]] std::filesystem::path normal_folder(const std::filesystem::path& folder);

/// Whether `inner` is `outer` or lies below it, by their names alone.
[[nodiscard]] bool is_within(const std::filesystem::path& inner, const std::filesystem::path& outer);

/// Whether there is such an entry. A dangling link counts, so that it is reported.
[[nodiscard]] bool is_present(const std::filesystem::path& path);

/// The numbers that stand in `name` where `pattern` has "#", if the rest is equal: "a_07" has 7 for "a_#".
[[nodiscard]] std::optional<std::vector<int>> numbers_in(std::string_view name, std::string_view pattern);

/// Raises the process's soft limit on descriptors, if `count` files of `folder` would leave too few of them.
/// Throws InputError if the hard limit is too low.
void allow_open_files(std::size_t count, const std::filesystem::path& folder);

}  // namespace reshard::checkpoints
