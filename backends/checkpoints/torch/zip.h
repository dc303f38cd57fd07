// This reads a zip archive's directory. Unlike a zip library, it takes an archive that is one part of a larger file, as
// in DCP, and says where a record's bytes lie, so that weights are read in place.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <unordered_map>

#include "backends/checkpoints/torch/cursor.h"

namespace reshard::checkpoints {

/// torch.save writes a record for each storage. Kimi-K2 has about 70,000 tensors.
constexpr std::uint64_t kMaxZipRecords = std::uint64_t{1} << 20;
constexpr std::uint64_t kMaxZipDirectoryBytes = std::uint64_t{256} << 20;

/// The directory of a zip archive as torch.save writes it: uncompressed, under one folder, perhaps zip64.
/// Every error is an InputError; the caller adds the file's name.
class Zip {
 public:
  enum class CheckCrc : std::uint8_t { when_read, now };

  /// The archive that fills `bytes` of `file`, which must outlive it.
  Zip(const InputFile& file, Interval bytes);

  /// Names leave out the top folder, as in "data.pkl".
  [[nodiscard]] bool has(const std::string& name) const { return records_.contains(name); }
  /// Where a record's bytes are in the file.
  [[nodiscard]] Interval locate(const std::string& name, CheckCrc when = CheckCrc::when_read) const;

 private:
  struct Record {
    std::uint64_t header = 0;
    std::uint64_t size = 0;
    std::uint32_t crc = 0;  ///< PyTorch writes 0 if its checksums are off.
    bool stored = true;     ///< Neither compressed nor encrypted.
  };

  /// Moves to the central directory, and returns how many records it lists.
  std::uint64_t find_directory();
  void read_record();

  const InputFile* file_;
  std::int64_t start_;
  mutable Cursor cursor_;
  std::unordered_map<std::string, Record> records_;
};

/// Whether it can be read, and starts as a zip file does.
[[nodiscard]] bool is_zip_file(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
