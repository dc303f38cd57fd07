#include "resharder/cpu/prefetcher.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace reshard {
namespace {

constexpr std::uintptr_t kPage = 4096;
// Two copies that share their rows are fetched as one, if the first would not read more than this.
constexpr std::int64_t kMaxSharedBytes = 32 << 10;

std::int64_t row_bytes(const Copy& copy) { return copy.columns * copy.from.column_stride; }

/// Whether two copies read the two parts of the same rows.
bool share_rows(const Copy& a, const Copy& b) {
  return a.rows > 1 && a.rows == b.rows && a.from.buffer == b.from.buffer && a.from.row_stride == b.from.row_stride &&
         (a.from.offset + row_bytes(a) == b.from.offset || b.from.offset + row_bytes(b) == a.from.offset);
}

}  // namespace

Prefetcher::Style Prefetcher::Style::for_this_cpu() {
#if defined(__x86_64__)
  // Intel's own prefetcher stops at the end of each page, and a core needs several under way to fill its queue.
  if (__builtin_cpu_is("intel")) return {.streams = kMaxStreams, .lead = kMaxStreams * kPage};
#endif
  return {.streams = 1, .lead = 2 * kPage, .to_first_level = true};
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
  // The rounding must not eat into the lead.
  owed_ += static_cast<std::int64_t>(stream.end - stream.begin) - bytes;
  return stream;
}

Prefetcher::Rows Prefetcher::next_rows() {
  const Copy& copy = copies_.front();
  copies_ = copies_.subspan(1);
  const std::byte* first = batch_->address_of(copy.from);
  // A bucket is in a cache already.
  if (first == nullptr || copy.from.buffer == Copy::kBucket || copy.from.column_stride != size_of(copy.from.dtype))
    return {};
  Rows rows{first, copy.rows, row_bytes(copy), copy.from.row_stride};
  if (!copies_.empty() && share_rows(copy, copies_.front()) && rows.count * rows.bytes <= kMaxSharedBytes) {
    rows.first += std::min<std::int64_t>(0, copies_.front().from.offset - copy.from.offset);
    rows.bytes += row_bytes(copies_.front());
    copies_ = copies_.subspan(1);
    // The first of them touches all the lines of both.
    const std::int64_t lead = std::max(style_.lead, rows.count * rows.bytes);
    owed_ += lead - std::exchange(style_.lead, lead);
  }
  if (rows.bytes == rows.stride) return {rows.first, 1, rows.count * rows.bytes};
  return rows;
}

}  // namespace reshard
