#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/devices/cpu/digest_accumulator.h"

namespace reshard {

/// Adds what one copy writes to its partial digests. The kernels show it the elements in order, a few lines at a time,
/// while those are in the nearest cache and the next are on their way from memory.
class CopyDigester {
 public:
  /// It counts nothing if the copy has no partial digest, or the accumulator has none. It keeps references to both.
  CopyDigester(const Copy& copy, DigestAccumulator& accumulator);

  [[nodiscard]] bool is_idle() const { return is_idle_; }

  /// The next `bytes` of the current row, in whole elements of the target's type.
  void add(const std::byte* elements, std::size_t bytes);
  /// The next `count` rows, which are `stride` bytes apart.
  void add_rows(const std::byte* first, std::int64_t count, std::int64_t stride);
  /// The next `bytes`, in whole elements, which run on from row to row with no gaps.
  void add_packed(const std::byte* elements, std::int64_t bytes);
  /// For a copy that does not cast: `end` is how far its source has been read without a gap. That may be within
  /// an element, or rows further on.
  void follow(const std::byte* source, const std::byte* end);

 private:
  void take(const std::byte* first, std::int64_t rows, std::int64_t columns, std::int64_t stride);

  const Copy& copy_;
  DigestAccumulator& accumulator_;
  bool is_idle_;
  std::int64_t size_;
  std::int64_t row_ = 0;
  std::int64_t column_ = 0;
};

}  // namespace reshard
