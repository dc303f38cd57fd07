#pragma once

#include "backends/cuda/kernel/table.h"
#include "cuda/simulator/runtime.h"

namespace reshard::simulator {

/// Runs the product's kernel on the host: blocks in a random order, and between barriers their threads likewise.
void run_grid(Runtime& runtime, int gpu, const cuda::Launch& launch, std::uint32_t blocks);

}  // namespace reshard::simulator
