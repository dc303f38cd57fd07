#include "backends/devices/cpu/prefetcher.h"

#include <algorithm>
#include <limits>

namespace reshard {
namespace {

constexpr std::uintptr_t kPage = 4096;

std::int64_t row_bytes(const Copy& copy) { return copy.columns * copy.from.column_stride; }

}  // namespace

bool starts_with_pair(std::span<const Copy> copies) {
  if (copies.size() < 2) return false;
  const Copy& left = copies[0];
  const Copy& right = copies[1];
  return left.from.buffer >= 0 && left.from.buffer == right.from.buffer && left.rows > 1 && left.rows == right.rows &&
         left.from.row_stride == right.from.row_stride && left.from.offset + row_bytes(left) == right.from.offset;
}

Prefetcher::Style Prefetcher::Style::for_this_cpu() {
#if defined(__x86_64__)
  // Intel's own prefetcher stops at the end of each page, and a core needs several under way to fill its queue.
  if (__builtin_cpu_is("intel")) return {.streams = kMaxStreams, .lead = kMaxStreams * kPage};
  // Zen 4 copies a quarter faster by way of its second level. Zen 3, of the same family, does not mind.
  if (__builtin_cpu_is("amdfam19h")) return {.streams = 1, .lead = 4 * kPage};
#endif
  return {.streams = 1, .lead = 4 * kPage, .to_first_level = true};
}

Prefetcher::Prefetcher(const Batch& batch, const Style& style) : batch_(&batch), style_(style), copies_(batch.copies) {
  advance(style.lead);
}

void Prefetcher::refill() {
  std::size_t kept = 0;
  for (const auto [begin, end] : std::span(streams_).first(active_)) {
    if (begin + offset_ < end) streams_[kept++] = {begin + offset_, end};
  }
  while (kept < style_.streams && (rows_.count > 0 || !copies_.empty())) {
    if (rows_.count == 0) {
      rows_ = next_rows();
    } else {
      streams_[kept++] = next_page();
    }
  }
  active_ = kept;
  offset_ = 0;
  shortest_ = kPage;
  for (const auto [begin, end] : std::span(streams_).first(active_)) shortest_ = std::min(shortest_, end - begin);
  if (active_ == 0) owed_ = std::numeric_limits<std::int64_t>::min();
}

Prefetcher::Stream Prefetcher::next_page() {
  const auto begin = reinterpret_cast<std::uintptr_t>(rows_.first + rows_.dealt);
  const std::int64_t bytes = std::min<std::int64_t>(rows_.bytes - rows_.dealt, kPage - begin % kPage);
  rows_.dealt += bytes;
  if (rows_.dealt == rows_.bytes && --rows_.count > 0) {
    rows_.first += rows_.stride;
    rows_.dealt = 0;
  }
  const Stream stream{begin / kStep * kStep, (begin + bytes + kStep - 1) / kStep * kStep};
  // The rounding must not shorten the lead.
  owed_ += static_cast<std::int64_t>(stream.end - stream.begin) - bytes;
  return stream;
}

Prefetcher::Rows Prefetcher::next_rows() {
  const std::span<const Copy> taken = copies_.first(starts_with_pair(copies_) ? 2 : 1);
  copies_ = copies_.subspan(taken.size());
  const Copy& copy = taken.front();
  const std::byte* first = batch_->address_of(copy.from);
  // A bucket is in a cache already.
  if (first == nullptr || copy.from.buffer == Copy::kBucket || copy.from.column_stride != size_of(copy.from.dtype))
    return {};
  const Rows rows{first, copy.rows, row_bytes(copy) + (taken.size() == 2 ? row_bytes(taken[1]) : 0),
                  copy.from.row_stride};
  if (rows.bytes == rows.stride) return {rows.first, 1, rows.count * rows.bytes};
  return rows;
}

}  // namespace reshard
