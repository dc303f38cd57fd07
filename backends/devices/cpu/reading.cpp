#include "backends/devices/cpu/reading.h"

namespace reshard {
namespace {

// Reading past a shorter gap is cheaper than another call.
constexpr std::int64_t kMaxGapBytes = 4096;

}  // namespace

std::optional<Overflow> read_copy(const Copy& copy, const Location& from, std::byte* to, std::span<std::byte> scratch,
                                  std::span<PartialDigest> partials, Stores stores) {
  const Copy::End& source = copy.from;
  const std::int64_t size = size_of(source.dtype);
  const std::int64_t down = (copy.rows - 1) * source.row_stride;
  const std::int64_t across = (copy.columns - 1) * source.column_stride;
  const std::int64_t extent = down + across + size;
  const auto is_one_run = [&](const Copy::End& end) {
    return end.dtype == source.dtype && end.column_stride == size &&
           (copy.rows == 1 || end.row_stride == across + size);
  };
  if (to != nullptr && copy.to.dtype == source.dtype && source.column_stride == size && copy.to.column_stride == size &&
      from.source->run(from.index, copy, to, stores == Stores::streaming, partials)) {
    return std::nullopt;
  }
  if (to != nullptr && is_one_run(source) && is_one_run(copy.to)) {
    from.source->read(from.index, source.offset, std::span(to, extent));
    return run_copy(copy, to, nullptr, Stores::cached, partials);
  }

  const bool rows_outermost = copy.rows > 1 && (copy.columns == 1 || source.row_stride >= source.column_stride);
  const std::int64_t gap =
      rows_outermost ? source.row_stride - across : (copy.columns > 1 ? source.column_stride - down : 0);
  if (extent <= std::ssize(scratch) && gap <= kMaxGapBytes) {
    from.source->read(from.index, source.offset, scratch.first(extent));
    return run_copy(copy, scratch.data(), to, Stores::cached, partials);
  }

  // Halve the axis that reaches furthest in the source.
  const std::int64_t count = rows_outermost ? copy.rows : copy.columns;
  std::optional<Overflow> first;
  for (const auto [begin, end] : {Interval{0, count / 2}, Interval{count / 2, count}}) {
    const Copy half = rows_outermost ? copy.some_rows(begin, end - begin) : copy.some_columns(begin, end - begin);
    const std::optional<Overflow> overflow = read_copy(
        half, from, to == nullptr ? nullptr : to + (half.to.offset - copy.to.offset), scratch, partials, stores);
    if (!first) first = overflow;
  }
  return first;
}

}  // namespace reshard
