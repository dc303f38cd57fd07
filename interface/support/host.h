#pragma once

#include <string>

namespace reshard {

/// Equal for processes that run on the same cores.
[[nodiscard]] std::string machine_identity();

/// Equal for processes that can share memory. A host name would not do: the memory is handed over through
/// an abstract socket, which takes the same network namespace, and only to the same user.
[[nodiscard]] std::string host_identity();

}  // namespace reshard
