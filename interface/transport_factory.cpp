#include "interface/transport_factory.h"

#include <algorithm>

namespace reshard {

SlotBytes TransportContext::slot_bytes() const {
  const auto is_left = [&](int peer) {
    return channels.transport_to[peer] == nullptr || !channels.transport_to[peer]->takes_gpu_memory();
  };
  SlotBytes most;
  for (const Pass* pass : passes) {
    for (const Bucket& bucket : pass->outgoing) {
      if (std::ranges::any_of(bucket.path.readers, is_left))
        most.outgoing = std::max(most.outgoing, kHeaderBytes + bucket.bytes);
    }
    for (const Bucket& bucket : pass->incoming) {
      if (is_left(bucket.path.sender)) most.incoming = std::max(most.incoming, kHeaderBytes + bucket.bytes);
    }
  }
  return most;
}

const Allocation& TransportContext::get_host_ring() const {
  if (!host_ring.owner) host_ring = allocate_on_host(channels.slots * slot_bytes().outgoing);
  return host_ring;
}

}  // namespace reshard
