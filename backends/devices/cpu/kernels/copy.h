#pragma once

#include <cstddef>
#include <optional>

#include "backends/devices/cpu/digest_accumulator.h"
#include "backends/devices/cpu/prefetcher.h"
#include "interface/device.h"
#include "interface/overflow.h"

namespace reshard {

enum class Stores {
  cached,
  streaming,  ///< Past the caches where that pays, which spares reading the lines that are overwritten.
};

/// Runs `copy` between the addresses of its first elements, with the best instructions that this CPU has.
/// A null `from` gives zeros, and a null `to` only digests. No alignment is needed. Casts round to nearest even, as
/// PyTorch's do. Returns the first finite element that it has written as an infinity.
std::optional<Overflow> run_copy(const Copy& copy, const std::byte* from, std::byte* to, Stores stores,
                                 Prefetcher& ahead, DigestAccumulator& accumulator);

/// The same, for a source that is in the cache already.
inline std::optional<Overflow> run_copy(const Copy& copy, const std::byte* from, std::byte* to, Stores stores,
                                        std::span<PartialDigest> partials = {}) {
  Prefetcher idle;
  DigestAccumulator accumulator(partials);
  return run_copy(copy, from, to, stores, idle, accumulator);
}

/// Orders this thread's streaming stores before its later stores.
void flush_streaming_stores();

}  // namespace reshard
