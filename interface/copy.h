#pragma once

#include <cstdint>

#include <reshard/digest.h>
#include <reshard/dtype.h>

namespace reshard {

/// What has been written of one tensor, or of some part of it.
struct PartialDigest {
  std::uint64_t key = 0;  ///< The tensor's; see interface/digest.h.
  Digest digest = {};
  std::int64_t elements = 0;
};

/// One strided copy-and-cast of `rows` x `columns` elements. It names buffers by number, so a table of
/// these outlives any change of address.
struct Copy {
  static constexpr std::int32_t kBucket = -1;  ///< The batch's bucket.
  static constexpr std::int32_t kZeros = -2;   ///< As a source: zeros.
  static constexpr std::int32_t kNowhere =
      -3;  ///< As a target: nothing is written, but all is digested, as `to.dtype`.

  /// All in bytes.
  struct End {
    std::int64_t offset = 0;
    std::int64_t row_stride = 0;
    std::int64_t column_stride = 0;
    std::int32_t buffer = 0;
    DType dtype = DType::u8;
  };

  /// Where the elements lie in their tensor, numbered row-major, and which partial digest each row adds to.
  struct Place {
    static constexpr std::int32_t kNoPartial = -1;

    std::int64_t position = 0;
    std::int64_t row_stride = 0;  ///< It may be negative, where rows are of different tensors.
    std::int64_t column_stride = 0;
    std::int32_t partial = kNoPartial;
    std::int32_t partial_stride = 0;
  };

  End from;
  End to;
  std::int32_t rows = 1;
  std::int32_t columns = 0;
  Place place = {};

  /// Its `count` rows from `first` on, and likewise columns.
  [[nodiscard]] constexpr Copy some_rows(std::int64_t first, std::int64_t count) const {
    Copy part = *this;
    part.from.offset += first * from.row_stride;
    part.to.offset += first * to.row_stride;
    part.place.position += first * place.row_stride;
    part.place.partial += static_cast<std::int32_t>(first * place.partial_stride);
    part.rows = static_cast<std::int32_t>(count);
    return part;
  }
  [[nodiscard]] constexpr Copy some_columns(std::int64_t first, std::int64_t count) const {
    Copy part = *this;
    part.from.offset += first * from.column_stride;
    part.to.offset += first * to.column_stride;
    part.place.position += first * place.column_stride;
    part.columns = static_cast<std::int32_t>(count);
    return part;
  }
};

}  // namespace reshard
