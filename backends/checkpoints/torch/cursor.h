#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include <reshard/box.h>

#include "interface/support/fail.h"
#include "interface/support/file.h"

namespace reshard::checkpoints {

/// A Cursor reads a stretch of a file a few bytes at a time, through a buffer. Positions count from the stretch's
/// start. Throws InputError rather than leave the stretch.
class Cursor {
 public:
  Cursor(const InputFile& file, Interval bytes, std::int64_t read_ahead)
      : file_(&file), bytes_(bytes), read_ahead_(read_ahead) {}

  [[nodiscard]] std::int64_t size() const { return bytes_.size(); }
  [[nodiscard]] std::int64_t position() const { return position_; }

  void seek(std::uint64_t position) {
    position_ = 0;
    skip(position);
  }

  void skip(std::uint64_t count) {
    if (count > static_cast<std::uint64_t>(size() - position_)) {
      fail("it is cut short or damaged: {} bytes should follow byte {} of {}", count, position_, size());
    }
    position_ += static_cast<std::int64_t>(count);
  }

  /// The view lasts until the next read.
  std::string_view take(std::uint64_t count) {
    const std::int64_t first = position_;
    skip(count);
    if (first < buffered_from_ || position_ > buffered_from_ + std::ssize(buffer_)) {
      buffer_ = file_->read(bytes_.begin + first, std::max(position_ - first, std::min(read_ahead_, size() - first)));
      buffered_from_ = first;
    }
    return std::string_view(buffer_).substr(first - buffered_from_, count);
  }

  /// An unsigned little-endian number of up to 8 bytes.
  std::uint64_t number(std::size_t width) {
    const std::string_view bytes = take(width);
    std::uint64_t value = 0;
    while (width-- > 0) value = value << 8 | static_cast<unsigned char>(bytes[width]);
    return value;
  }

 private:
  const InputFile* file_;
  Interval bytes_;
  std::int64_t read_ahead_;
  std::int64_t position_ = 0;
  std::int64_t buffered_from_ = 0;
  std::string buffer_;
};

}  // namespace reshard::checkpoints
