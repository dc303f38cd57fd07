// What a process finds out about its host: the identity, the addresses, and its share of the cores.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace reshard {

/// Equal for processes that run on the same cores.
[[nodiscard]] std::string machine_identity();

/// Equal for processes that can share memory. A host name would not do: the memory is handed over through
/// an abstract socket, which takes the same network namespace, and only to the same user.
[[nodiscard]] std::string host_identity();

/// The first IP address of the network interface `name`, such as "eth0". Throws InputError if it has none.
[[nodiscard]] std::string address_of_interface(std::string_view name);

/// The cores that this thread may run on, ascending. mpirun often binds a process to just one.
[[nodiscard]] std::vector<int> allowed_cores();

/// How many threads a process may keep busy, if it has `own` cores and the processes on its machine, itself
/// included, have `everyones`. At least 1, and within the container's CPU quota.
[[nodiscard]] int fair_share(std::span<const int> own, std::span<const std::vector<int>> everyones);

/// The threads that copy: as many as are `wanted`, or else what suits a share of `cores`. Throws InputError.
[[nodiscard]] int threads_for(std::optional<int> wanted, int cores);

}  // namespace reshard
