#pragma once

#include <memory>
#include <string>
#include <vector>

#include "interface/support/deadline.h"
#include "interface/support/posix.h"

// Freeing memory that another process still has open through CUDA IPC is undefined, and processes close their
// connections when they please. So each importer holds a lease, and the exporter frees only when none is left.
// A lease is the name of an abstract socket: it takes no messages, and ends with its process however that dies.

namespace reshard::cuda {

/// The lease lasts as long as the result. Throws SystemError.
[[nodiscard]] Descriptor take_lease(const std::string& name);

/// Drops `memory` once nobody holds any of `leases`. If that is not so by `deadline`, a thread goes on waiting.
void drop_when_unleased(std::shared_ptr<void> memory, std::vector<std::string> leases, Deadline deadline) noexcept;

}  // namespace reshard::cuda
