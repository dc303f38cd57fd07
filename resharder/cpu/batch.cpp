#include "resharder/cpu/batch.h"

#include "resharder/cpu/reading.h"

namespace reshard {
namespace {

struct FlushOnExit {
  ~FlushOnExit() { flush_streaming_stores(); }
};

}  // namespace

void run_batch(const Batch& batch, std::span<std::byte> scratch, Stores into_bucket) {
  const Stores elsewhere = batch.bypass_cache ? Stores::streaming : Stores::cached;
  const FlushOnExit flush;
  Prefetcher ahead(batch);
  for (const Copy& copy : batch.copies) {
    std::byte* to = batch.address_of(copy.to);
    if (copy.from.buffer >= 0 && batch.buffers[copy.from.buffer].source != nullptr) {
      read_copy(copy, batch.buffers[copy.from.buffer], to, scratch);
    } else {
      run_copy(copy, batch.address_of(copy.from), to, copy.to.buffer == Copy::kBucket ? into_bucket : elsewhere, ahead);
    }
  }
}

}  // namespace reshard
