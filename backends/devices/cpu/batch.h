#pragma once

#include <cstddef>
#include <span>

#include "backends/devices/cpu/kernels/copy.h"
#include "interface/device.h"

namespace reshard {

/// Runs `batch` on this thread. Its writes are ordered before the thread's later ones.
/// `scratch` is for buffers that have no address; see read_copy().
void run_batch(const Batch& batch, std::span<std::byte> scratch, Stores into_bucket = Stores::cached);

}  // namespace reshard
