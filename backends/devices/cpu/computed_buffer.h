#pragma once

#include <atomic>
#include <cstddef>
#include <span>

#include "backends/devices/cpu/kernels/copy.h"

namespace reshard {

/// Runs `copy` out of a computed buffer, which is one of the batch's. The rest is as for read_copy().
/// Throws InputError if a value overflows the buffer's own type.
std::optional<Overflow> compute_copy(const Copy& copy, const Batch& batch, std::span<std::byte> scratch, Stores stores,
                                     DigestAccumulator& accumulator);

/// One thread's part of Device::find_maxima(). The rows of blocks are numbered on through all formulas, and each thread
/// takes the `next` until none is left.
void find_some_maxima(std::span<const Location> buffers, std::atomic<std::int64_t>& next);

}  // namespace reshard
