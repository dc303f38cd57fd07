#pragma once

#include "backends/devices/cuda/gpu.h"
#include "tests/backends/devices/cuda/simulator/runtime.h"

namespace reshard::simulator {

/// Runs one of the product's kernels on the host: blocks in a random order, and between barriers their threads
/// likewise.
void run_grid(Runtime& runtime, int gpu, const cuda::Work& work, std::uint32_t blocks);

}  // namespace reshard::simulator
