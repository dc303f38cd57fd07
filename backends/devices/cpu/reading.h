#pragma once

#include <cstddef>
#include <span>

#include "backends/devices/cpu/kernels/copy.h"

namespace reshard {

/// Small enough to stay in a core's own cache between the read and the copy.
constexpr std::size_t kScratchBytes = std::size_t{256} << 10;

/// Runs a copy that transposes, whose columns lie far apart in its source. They are read side by side into `scratch`,
/// since to copy one at a time would write single elements.
template <class Read>
std::optional<Overflow> read_columns(const Copy& copy, const Read& read, std::byte* to, std::span<std::byte> scratch,
                                     std::span<PartialDigest> partials, std::int64_t column_bytes) {
  const Copy::End& source = copy.from;
  for (std::int64_t column = 0; column < copy.columns; ++column) {
    read(source.offset + column * source.column_stride, scratch.subspan(column * column_bytes, column_bytes));
  }
  Copy gathered = copy;
  gathered.from.column_stride = column_bytes;
  std::optional<Overflow> overflow = run_copy(gathered, scratch.data(), to, Stores::cached, partials);
  if (overflow)
    overflow->offset += (overflow->offset - source.offset) / column_bytes * (source.column_stride - column_bytes);
  return overflow;
}

/// Runs `copy` out of a buffer that has no address, through `scratch` where it must cast or gather.
/// `read(offset, into)` fetches bytes of that buffer. Returns what run_copy() does.
template <class Read>
std::optional<Overflow> read_copy(const Copy& copy, const Read& read, std::byte* to, std::span<std::byte> scratch,
                                  std::span<PartialDigest> partials = {}) {
  // Reading past a shorter gap is cheaper than another call.
  constexpr std::int64_t kMaxGapBytes = 4096;
  const Copy::End& source = copy.from;
  const std::int64_t size = size_of(source.dtype);
  const std::int64_t down = (copy.rows - 1) * source.row_stride;
  const std::int64_t across = (copy.columns - 1) * source.column_stride;
  const std::int64_t extent = down + across + size;
  const auto is_one_run = [&](const Copy::End& end) {
    return end.dtype == source.dtype && end.column_stride == size &&
           (copy.rows == 1 || end.row_stride == across + size);
  };
  if (to != nullptr && is_one_run(source) && is_one_run(copy.to)) {
    read(source.offset, std::span(to, extent));
    return run_copy(copy, to, nullptr, Stores::cached, partials);
  }

  const bool rows_outermost = copy.rows > 1 && (copy.columns == 1 || source.row_stride >= source.column_stride);
  const std::int64_t gap =
      rows_outermost ? source.row_stride - across : (copy.columns > 1 ? source.column_stride - down : 0);
  if (extent <= std::ssize(scratch) && gap <= kMaxGapBytes) {
    read(source.offset, scratch.first(extent));
    return run_copy(copy, scratch.data(), to, Stores::cached, partials);
  }
  if (!rows_outermost && gap > kMaxGapBytes && copy.columns * (down + size) <= std::ssize(scratch)) {
    return read_columns(copy, read, to, scratch, partials, down + size);
  }

  // Halve the axis that reaches furthest in the source.
  const std::int64_t count = rows_outermost ? copy.rows : copy.columns;
  std::optional<Overflow> first;
  for (const auto [begin, end] : {Interval{0, count / 2}, Interval{count / 2, count}}) {
    const Copy half = rows_outermost ? copy.some_rows(begin, end - begin) : copy.some_columns(begin, end - begin);
    const std::optional<Overflow> overflow =
        read_copy(half, read, to == nullptr ? nullptr : to + (half.to.offset - copy.to.offset), scratch, partials);
    if (!first) first = overflow;
  }
  return first;
}

/// For read_copy(), of a buffer that a ReadableSource has.
[[nodiscard]] inline auto reader_of(const Location& from) {
  return [&from](std::int64_t offset, std::span<std::byte> into) { from.source->read(from.index, offset, into); };
}

}  // namespace reshard
