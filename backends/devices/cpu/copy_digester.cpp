#include "backends/devices/cpu/copy_digester.h"

#include <algorithm>
#include <bit>

#include "backends/devices/cpu/kernels/digest.h"
#include "interface/digest.h"

namespace reshard {
namespace {

// Part of a row is left for later while it is shorter than this, which spares the slow ends of short runs.
constexpr std::int64_t kMinPartBytes = 4032;

}  // namespace

CopyDigester::CopyDigester(const Copy& copy, DigestAccumulator& accumulator)
    : copy_(copy),
      accumulator_(accumulator),
      is_idle_(copy.place.partial == Copy::Place::kNoPartial || !accumulator.has_partials()),
      size_(size_of(copy.to.dtype)) {}

void CopyDigester::add(const std::byte* elements, std::size_t bytes) {
  if (!is_idle() && bytes > 0)
    take(elements, 1, static_cast<std::int64_t>(bytes >> std::countr_zero<std::size_t>(size_)), 0);
}

void CopyDigester::add_rows(const std::byte* first, std::int64_t count, std::int64_t stride) {
  if (is_idle()) return;
  if (copy_.place.partial_stride == 0) return take(first, count, copy_.columns, stride);
  for (std::int64_t row = 0; row < count; ++row) take(first + row * stride, 1, copy_.columns, 0);
}

void CopyDigester::add_packed(const std::byte* elements, std::int64_t bytes) {
  const std::int64_t row_bytes = copy_.columns * size_;
  for (const std::byte* end = elements + bytes; !is_idle() && elements < end;) {
    if (const std::int64_t left = end - elements; column_ == 0 && left >= 2 * row_bytes) {
      add_rows(elements, left / row_bytes, row_bytes);
      elements = end - left % row_bytes;
    } else {
      const std::int64_t part = std::min(left, row_bytes - column_ * size_);
      add(elements, part);
      elements += part;
    }
  }
}

void CopyDigester::follow(const std::byte* source, const std::byte* end) {
  const std::int64_t row_bytes = copy_.columns * size_;
  const std::int64_t stride = copy_.from.row_stride;
  while (!is_idle() && row_ < copy_.rows) {
    const std::byte* next = source + row_ * stride + column_ * size_;
    const std::int64_t ready = end - next;
    const std::int64_t rest_of_row = row_bytes - column_ * size_;
    if (column_ == 0 && stride == row_bytes && ready >= 2 * row_bytes) {
      add_rows(next, ready / row_bytes, stride);
    } else if (ready >= rest_of_row) {
      add(next, rest_of_row);
      // After a gap, `end` says nothing of the next row.
      if (stride != row_bytes) return;
    } else {
      if (ready >= kMinPartBytes) add(next, ready / 64 * 64);
      return;
    }
  }
}

void CopyDigester::take(const std::byte* first, std::int64_t rows, std::int64_t columns, std::int64_t stride) {
  Copy::Place place = copy_.place;
  place.position += row_ * place.row_stride + column_ * place.column_stride;
  const std::int64_t partial = place.partial + row_ * place.partial_stride;
  accumulator_.add(partial,
                   digest_of({copy_.to.dtype, first, rows, columns, stride}, accumulator_.key_of(partial), place),
                   rows * columns);
  column_ += columns;
  if (column_ == copy_.columns) {
    column_ = 0;
    row_ += rows;
  }
}

}  // namespace reshard
