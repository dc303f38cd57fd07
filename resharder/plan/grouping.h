// This divides the buffers that a sink takes as whole tensors into groups.
#pragma once

#include <cstdint>
#include <vector>

#include "resharder/plan/planner.h"

namespace reshard {

/// Buffers in a bucket or a group start on a multiple of this: a cache line, and the widest vector.
constexpr std::int64_t kAlignment = 64;

/// An update goes in steps. Step 0 writes all that is delivered in place; each later one is a group.
/// Holds the target buffers of each step, by their rows in the layout's tables.
using Steps = std::vector<std::vector<int>>;

/// Fills groups in the layout's order, up to `group_bytes` on the rank that holds most, so they are the
/// same on every rank. A group is larger only if it is one buffer, or buffers that must arrive together.
[[nodiscard]] Steps make_steps(const Planner& planner, std::int64_t group_bytes);

}  // namespace reshard
