#include "resharder/cpu/reading.h"

#include "resharder/cpu/kernels.h"

namespace reshard {
namespace {

// Reading past a shorter gap is cheaper than another call.
constexpr std::int64_t kMaxGapBytes = 4096;

}  // namespace

void read_copy(const Copy& copy, const Location& from, std::byte* to, std::span<std::byte> scratch) {
  const Copy::End& source = copy.from;
  const std::int64_t size = size_of(source.dtype);
  const std::int64_t down = (copy.rows - 1) * source.row_stride;
  const std::int64_t across = (copy.columns - 1) * source.column_stride;
  const std::int64_t extent = down + across + size;
  if (copy.rows == 1 && source.dtype == copy.to.dtype && source.column_stride == size &&
      copy.to.column_stride == size) {
    return from.source->read(from.index, source.offset, std::span(to, extent));
  }

  const bool rows_outermost = copy.rows > 1 && (copy.columns == 1 || source.row_stride >= source.column_stride);
  const std::int64_t gap =
      rows_outermost ? source.row_stride - across : (copy.columns > 1 ? source.column_stride - down : 0);
  if (extent <= std::ssize(scratch) && gap <= kMaxGapBytes) {
    from.source->read(from.index, source.offset, scratch.first(extent));
    return run_copy(copy, scratch.data(), to, Stores::cached);
  }

  // Halve the axis that reaches furthest in the source.
  const auto count = rows_outermost ? &Copy::rows : &Copy::columns;
  const auto stride = rows_outermost ? &Copy::End::row_stride : &Copy::End::column_stride;
  Copy half = copy;
  const std::int32_t first = half.*count /= 2;
  read_copy(half, from, to, scratch);
  half.*count = copy.*count - first;
  half.from.offset += first * source.*stride;
  read_copy(half, from, to + first * copy.to.*stride, scratch);
}

}  // namespace reshard
