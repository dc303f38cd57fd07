#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "interface/posix.h"

namespace reshard {

/// A regular file, open for reading from any thread. Errors name the file.
class InputFile {
 public:
  /// Follows symbolic links. Throws InputError if there is no such file, or it is a Git LFS pointer.
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Throws InputError unless the file has `bytes` bytes at `offset`.
  void require(std::int64_t offset, std::int64_t bytes) const;
  /// Throws InputError past the end, and SystemError if reading fails.
  void read(std::int64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t bytes) const;
  /// Throws InputError if the file is longer than `max_bytes`.
  [[nodiscard]] std::string read_all(std::int64_t max_bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
};

/// A new file, open for writing. Every failure is a SystemError that names the file.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);

  /// Makes the file `bytes` zeros long, and claims the space now where the file system can.
  void reserve(std::int64_t bytes);
  /// Also starts moving the bytes to disk, so that little is left for close() to wait for.
  void write(std::int64_t offset, std::span<const std::byte> bytes);
  /// Returns once everything is on disk.
  void close();

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

void write_file(const std::filesystem::path& path, std::string_view text);

}  // namespace reshard
