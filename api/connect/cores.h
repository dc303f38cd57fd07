#pragma once

#include <optional>
#include <span>
#include <vector>

namespace reshard {

/// The cores that this thread may run on, ascending. mpirun often binds a process to just one.
[[nodiscard]] std::vector<int> allowed_cores();

/// How many threads a process may keep busy, if it has `own` cores and the processes on its machine, itself
/// included, have `everyones`. At least 1, and within the container's CPU quota.
[[nodiscard]] int fair_share(std::span<const int> own, std::span<const std::vector<int>> everyones);

/// The threads that copy: as many as are `wanted`, or else what suits a share of `cores`. Throws InputError.
[[nodiscard]] int threads_for(std::optional<int> wanted, int cores);

}  // namespace reshard
