#include "backends/devices/cpu/batch.h"

#include <algorithm>
#include <bit>

#include "backends/devices/cpu/computed_buffer.h"
#include "backends/devices/cpu/reading.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

// How much of their source a pair of copies reads before each has had its turn. It is within the prefetcher's lead.
constexpr std::int64_t kBandBytes = 16 << 10;

bool is_produced(const Batch& batch, const Copy& copy) {
  return copy.from.buffer >= 0 && batch.buffers[copy.from.buffer].is_produced_on_demand();
}

void run_in_bands(std::span<const Copy> pair, const auto& run) {
  const std::int64_t row_bytes = (std::int64_t{pair[0].columns} + pair[1].columns) * size_of(pair[0].from.dtype);
  // A power of two of short rows is most likely to end on a line.
  const auto band_rows =
      static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(std::max<std::int64_t>(1, kBandBytes / row_bytes)));
  for (std::int64_t row = 0; row < pair[0].rows; row += band_rows) {
    for (const Copy& copy : pair) run(copy.some_rows(row, std::min(band_rows, copy.rows - row)));
  }
}

}  // namespace

void run_batch(const Batch& batch, std::span<std::byte> scratch, Stores into_bucket) {
  Prefetcher ahead(batch);
  DigestAccumulator accumulator(batch.partials);
  const Stores elsewhere = batch.bypass_cache ? Stores::streaming : Stores::cached;
  const auto run = [&](const Copy& copy) {
    std::byte* to = batch.address_of(copy.to);
    const Stores stores = copy.to.buffer == Copy::kBucket ? into_bucket : elsewhere;
    std::optional<Overflow> overflow;
    if (!is_produced(batch, copy)) {
      overflow = run_copy(copy, batch.address_of(copy.from), to, stores, ahead, accumulator);
    } else if (const Location& from = batch.buffers[copy.from.buffer]; from.computed != nullptr) {
      overflow = compute_copy(copy, batch, scratch, stores, accumulator);
    } else {
      overflow = read_copy(copy, reader_of(from), to, scratch, batch.partials);
    }
    if (overflow) throw OverflowError(*overflow);
  };
  const std::exception_ptr failure = failure_of([&] {
    for (std::span<const Copy> left = batch.copies; !left.empty();) {
      const bool pair = starts_with_pair(left) && !is_produced(batch, left[0]);
      pair ? run_in_bands(left.first(2), run) : run(left[0]);
      left = left.subspan(pair ? 2 : 1);
    }
  });
  flush_streaming_stores();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace reshard
