#pragma once

#include <cstddef>
#include <span>

#include "backends/devices/cpu/kernels/copy.h"

namespace reshard {

/// Small enough to stay in a core's own cache between the read and the copy.
constexpr std::size_t kScratchBytes = std::size_t{256} << 10;

/// Runs `copy` out of a buffer that has no address, through `scratch` where it must cast or gather.
/// Returns what run_copy() does.
std::optional<Overflow> read_copy(const Copy& copy, const Location& from, std::byte* to, std::span<std::byte> scratch,
                                  std::span<PartialDigest> partials = {}, Stores stores = Stores::cached);

}  // namespace reshard
