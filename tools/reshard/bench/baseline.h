// A baseline is the least that an update could cost, which --floor reports: a plain copy or cast from one unbroken
// block to another.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <reshard/dtype.h>

#include "backends/devices/cuda/gpu.h"

namespace reshard::cli {

/// Each of these copies to `bytes` bytes of type `to` in another way, on `gpu` or else on `threads` threads. The floor
/// is the fastest of them.
[[nodiscard]] std::vector<std::function<void()>> baselines(std::int64_t bytes, DType from, DType to, int threads,
                                                           const cuda::Gpu* gpu);

}  // namespace reshard::cli
