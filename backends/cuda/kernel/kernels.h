#pragma once

#include <array>
#include <variant>

#include "backends/cuda/kernel/scatter.h"
#include "backends/cuda/kernel/table.h"

namespace reshard::cuda {

/// The one argument of some kernel. Each says how many blocks() it takes, of kThreads threads.
using Work = std::variant<Launch, Scatter, Making, Gauging>;

constexpr std::array<const char*, std::variant_size_v<Work>> kKernelNames{"reshard_copy", "reshard_scatter",
                                                                          "reshard_make", "reshard_gauge"};

}  // namespace reshard::cuda
