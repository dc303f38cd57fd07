// These read and write files, with errors that name them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include <reshard/box.h>

#include "interface/support/checksums.h"
#include "interface/support/posix.h"

namespace reshard {

/// What changes whenever a file is written or replaced, even if its time of modification is set back.
class FileStamp {
 public:
  /// Of the file at `path`, through any links, or of there being none.
  explicit FileStamp(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Throws SystemError if the path now has another stamp.
  void require_unchanged() const;

 private:
  std::filesystem::path path_;
  std::filesystem::path absolute_;  ///< The process may move to another folder.
  std::array<std::int64_t, 5> marks_;
};

/// A regular file, open for reading from any thread. Errors name the file.
class InputFile {
 public:
  /// Follows symbolic links. Throws InputError if there is no such file, or it is a Git LFS pointer.
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return stamp_.path(); }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Throws InputError unless the file has `bytes` bytes at `offset`.
  void require(std::int64_t offset, std::int64_t bytes) const;
  /// For weights. Throws InputError past the end or for a record with a wrong CRC, and SystemError if reading fails.
  void read(std::int64_t offset, std::span<std::byte> into) const;
  /// For headers, which are read ahead. It counts towards no CRC.
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t bytes) const;

  /// Has the CRC-32 of `record` checked if any of it is read. It is not for a time when other threads are reading.
  void expect_crc(Interval record, std::uint32_t crc) const;
  /// Reads a `record` just to check it.
  void require_crc(Interval record, std::uint32_t crc) const;

  /// To be called before what was read is relied on. It finishes the CRCs of records that were read only in part, and
  /// throws as read() does. It throws SystemError if the file has been written or replaced since it was opened.
  void confirm() const;

 private:
  void fill(std::int64_t offset, std::span<std::byte> into) const;
  void read_through(Interval bytes, Checksums& checksums) const;
  void require_intact(Checksums& checksums) const;

  FileStamp stamp_;  ///< From before it was opened.
  Descriptor descriptor_;
  std::int64_t size_ = 0;
  mutable Checksums checksums_;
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

/// Reads a UTF-8 file, without any byte-order mark and with "\n" to end its lines. Throws InputError if it is longer
/// than `max_bytes` or is no such text, and SystemError if it changes meanwhile.
[[nodiscard]] std::string read_text(const std::filesystem::path& path, std::int64_t max_bytes);

void write_file(const std::filesystem::path& path, std::string_view text);

}  // namespace reshard
