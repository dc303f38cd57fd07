// This reads the metadata of PyTorch's distributed checkpoints (DCP), which FSDP and Megatron both write.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/checkpoints/torch/archive.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_dcp_file(std::string_view name);

/// A PyTorch distributed checkpoint: `.metadata`, which says where each chunk of each entry is, and the
/// `.distcp` files, in which each chunk is an archive of its own. Ranks that save without collectives each write
/// a `__R.metadata` instead. Every error is an InputError that names the file.
class Dcp {
 public:
  struct Entry {
    std::string key;
    /// The keys of the nested dicts that it was saved from; `key` is these joined with dots.
    std::vector<std::string> path;
    bool is_tensor = false;
    Shape shape = {};
    DType dtype = DType::f32;

    bool operator==(const Entry&) const = default;
  };

  struct Chunk {
    std::size_t entry = 0;
    Box box;
    Interval bytes;
  };

  /// Reads the metadata, less the entries that `wanted` declines. Their files need not exist.
  Dcp(std::filesystem::path folder, bool (*wanted)(const Entry&));

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// The numbers of the files that have a chunk of a `chosen` entry, in the order of the ranks that wrote them.
  [[nodiscard]] std::vector<int> files_with(const std::function<bool(std::size_t entry)>& chosen) const;
  [[nodiscard]] const std::filesystem::path& path(int file) const { return files_.at(file).first; }
  /// In the order of their bytes. Empty chunks are left out.
  [[nodiscard]] const std::vector<Chunk>& chunks(int file) const { return files_.at(file).second; }

  /// The tensor that `chunk` holds, where `file` is the open file that it is in.
  [[nodiscard]] StoredTensor tensor(const std::shared_ptr<const InputFile>& file, const Chunk& chunk) const;

 private:
  using Files = std::map<std::string, std::vector<Chunk>>;

  [[nodiscard]] Files read(Value metadata, bool (*wanted)(const Entry&));
  /// The number of `entry`, which another rank's metadata may have listed before.
  std::size_t enter(Entry entry);

  std::filesystem::path folder_;
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> entry_numbers_;
  std::vector<std::pair<std::filesystem::path, std::vector<Chunk>>> files_;
};

}  // namespace reshard::checkpoints
