#pragma once

#include <cstddef>

#include <reshard/sink.h>

#include "backends/devices/cpu/kernels/differences.h"

// The code for a bucket's changes. For each unit that has changed, it has the number of units since the last such one,
// seven bits to a byte with the top bit for "more", and then the new value. It holds no old values and no differences,
// so applying it twice does no harm.

namespace reshard {

/// So many changes are sure to take less room than a bucket of `bytes`, which are at least 64.
[[nodiscard]] constexpr std::size_t most_changes_in(std::size_t bytes) {
  // A gap takes a further byte only for every 128 units that it skips.
  return (bytes - bytes / kUnitBytes / 128 - 1) / (1 + kUnitBytes);
}

/// Codes the `changed` units of `bucket`, of which there are not more than that, and returns the start of `room`.
[[nodiscard]] ConstMemory encode_changes(ConstMemory bucket, Units changed, Memory room);

/// Returns false, perhaps after some changes, if `code` is cut short or reaches beyond the bucket.
[[nodiscard]] bool apply_changes(ConstMemory code, Memory bucket);

}  // namespace reshard
