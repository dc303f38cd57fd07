#pragma once

#include <memory>
#include <span>

#include "backends/transports/shm/shm_transport.h"
#include "resharder/collective/collective.h"

namespace reshard {

/// Collective. Shares a ring with each of `peers`, which must list this process too. Null if there are none.
[[nodiscard]] std::shared_ptr<shm::ShmTransport> share_memory(Collective& collective, std::span<const int> peers,
                                                              std::size_t ring_bytes);

}  // namespace reshard
