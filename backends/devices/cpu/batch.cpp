#include "backends/devices/cpu/batch.h"

#include <algorithm>
#include <bit>

#include "backends/devices/cpu/computed_buffer.h"
#include "backends/devices/cpu/reading.h"

namespace reshard {
namespace {

// How much of their source a pair of copies reads before each has had its turn. It is within the prefetcher's lead.
constexpr std::int64_t kBandBytes = 16 << 10;

/// Runs one batch, and orders its streaming stores however that ends.
class Runner {
 public:
  Runner(const Batch& batch, std::span<std::byte> scratch, Stores into_bucket)
      : batch_(batch), scratch_(scratch), into_bucket_(into_bucket), ahead_(batch), accumulator_(batch.partials) {}
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() { flush_streaming_stores(); }

  void run() {
    for (std::span<const Copy> left = batch_.copies; !left.empty();) {
      const bool pair = starts_with_pair(left) && !is_produced(left[0]);
      pair ? run_in_bands(left.first(2)) : run(left[0]);
      left = left.subspan(pair ? 2 : 1);
    }
  }

 private:
  [[nodiscard]] bool is_produced(const Copy& copy) const {
    return copy.from.buffer >= 0 && batch_.buffers[copy.from.buffer].is_produced_on_demand();
  }

  void run(const Copy& copy) {
    std::byte* to = batch_.address_of(copy.to);
    const Stores elsewhere = batch_.bypass_cache ? Stores::streaming : Stores::cached;
    const Stores stores = copy.to.buffer == Copy::kBucket ? into_bucket_ : elsewhere;
    const std::optional<Overflow> overflow =
        is_produced(copy) ? produce(copy, to, stores)
                          : run_copy(copy, batch_.address_of(copy.from), to, stores, ahead_, accumulator_);
    if (overflow) throw OverflowError(*overflow);
  }

  std::optional<Overflow> produce(const Copy& copy, std::byte* to, Stores stores) {
    const Location& from = batch_.buffers[copy.from.buffer];
    return from.computed != nullptr ? compute_copy(copy, batch_, scratch_, stores, accumulator_)
                                    : read_copy(copy, reader_of(from), to, scratch_, batch_.partials);
  }

  void run_in_bands(std::span<const Copy> pair) {
    const std::int64_t row_bytes = (std::int64_t{pair[0].columns} + pair[1].columns) * size_of(pair[0].from.dtype);
    // A power of two of short rows is most likely to end on a line.
    const auto band_rows =
        static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(std::max<std::int64_t>(1, kBandBytes / row_bytes)));
    for (std::int64_t row = 0; row < pair[0].rows; row += band_rows) {
      for (const Copy& copy : pair) run(copy.some_rows(row, std::min(band_rows, copy.rows - row)));
    }
  }

  const Batch& batch_;
  std::span<std::byte> scratch_;
  Stores into_bucket_;
  Prefetcher ahead_;
  DigestAccumulator accumulator_;
};

}  // namespace

void run_batch(const Batch& batch, std::span<std::byte> scratch, Stores into_bucket) {
  Runner(batch, scratch, into_bucket).run();
}

}  // namespace reshard
