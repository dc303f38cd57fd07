#pragma once

#include <array>
#include <variant>

#include "backends/devices/cuda/kernels/scatter.h"
#include "backends/devices/cuda/kernels/table.h"

namespace reshard::cuda {

/// The one argument of some kernel. Each says how many blocks() it takes, of kThreads threads.
using Work = std::variant<Launch, Scatter, FormulaLaunch, AmaxLaunch>;

constexpr std::array<const char*, std::variant_size_v<Work>> kKernelNames{"reshard_copy", "reshard_scatter",
                                                                          "reshard_make", "reshard_amax"};

}  // namespace reshard::cuda
