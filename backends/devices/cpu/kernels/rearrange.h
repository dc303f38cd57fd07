#pragma once

#include <cstddef>

#include "interface/copy.h"

namespace reshard {

/// Runs a `copy` that does not cast, whatever its strides, between the addresses of its first elements. It is for a
/// tile that fits the cache, and is fastest if it transposes or takes every second element. It writes to no gap, since
/// another thread may be filling those.
void rearrange(const Copy& copy, const std::byte* from, std::byte* to);

}  // namespace reshard
