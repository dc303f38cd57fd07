#include "backends/transports/delta/running_digest.h"

#include <algorithm>

#include "backends/devices/cpu/kernels/digest.h"
#include "interface/digest.h"

namespace reshard {
namespace {

// The vector kernels read this many elements in the time that one change takes.
constexpr std::int64_t kElementsPerChange = 48;

ElementRows rows_in(ConstMemory bucket, const Copy& copy) {
  return {copy.from.dtype, &bucket[copy.from.offset], copy.rows, copy.columns, copy.from.row_stride};
}

/// Those of `units` that touch the copy, or the gaps between its rows.
Units touching(const Copy& copy, Units units) {
  constexpr std::int64_t kUnit = kUnitBytes;
  const Copy::End& from = copy.from;
  const std::int64_t end = from.offset + (copy.rows - 1) * from.row_stride + copy.columns * from.column_stride;
  return {std::ranges::lower_bound(units, from.offset / kUnit), std::ranges::upper_bound(units, (end - 1) / kUnit)};
}

}  // namespace

RunningDigest::RunningDigest(std::span<const Copy> contents) {
  for (const Copy& copy : contents) {
    const std::int64_t rows = copy.place.partial_stride == 0 ? copy.rows : 1;
    for (std::int64_t row = 0; row < copy.rows; row += rows) runs_.push_back({copy.some_rows(row, rows), {}});
  }
  runs_.shrink_to_fit();
}

void RunningDigest::take_anew(ConstMemory bucket, std::span<const PartialDigest> partials) {
  for (auto& [copy, digest] : runs_)
    digest = digest_of(rows_in(bucket, copy), partials[copy.place.partial].key, copy.place);
}

void RunningDigest::follow(ConstMemory bucket, ConstMemory before, Units changed,
                           std::span<const PartialDigest> partials) {
  for (auto& [copy, digest] : runs_) {
    const Units own = touching(copy, changed);
    if (own.empty()) continue;
    const std::uint64_t key = partials[copy.place.partial].key;
    if (copy.from.dtype == DType::bf16 &&
        std::ssize(own) * kElementsPerChange < std::int64_t{copy.rows} * copy.columns) {
      digest += gain_of(copy, bucket.data(), before.data(), own, key);
    } else {
      digest = digest_of(rows_in(bucket, copy), key, copy.place);
    }
  }
}

void RunningDigest::add_to(std::span<PartialDigest> partials) const {
  for (const auto& [copy, digest] : runs_) {
    partials[copy.place.partial].digest += digest;
    partials[copy.place.partial].elements += std::int64_t{copy.rows} * copy.columns;
  }
}

}  // namespace reshard
