#include "interface/transport_factory.h"

#include <algorithm>

#include "interface/support/posix.h"

namespace reshard {
namespace {

/// `peers_of` gives the other ends of a bucket in `list`.
std::size_t slot_bytes(const TransportContext& context, std::vector<Bucket> Pass::*list, auto peers_of) {
  const auto goes_through_host = [&](int peer) {
    const Transport* transport = context.channels.transport_to[peer];
    return transport == nullptr || !transport->takes_gpu_memory();
  };
  std::size_t bytes = 0;
  for (const Pass* pass : context.passes) {
    for (const Bucket& bucket : pass->*list) {
      if (std::ranges::any_of(peers_of(bucket), goes_through_host))
        bytes = std::max(bytes, kHeaderBytes + bucket.bytes);
    }
  }
  return bytes;
}

}  // namespace

std::size_t TransportContext::outgoing_slot_bytes() const {
  return slot_bytes(*this, &Pass::outgoing, [](const Bucket& bucket) { return std::span(bucket.path.readers); });
}

std::size_t TransportContext::incoming_slot_bytes() const {
  return slot_bytes(*this, &Pass::incoming, [](const Bucket& bucket) { return std::span(&bucket.path.sender, 1); });
}

const Allocation& TransportContext::get_host_ring() const {
  if (host_ring.owner) return host_ring;
  const auto memory = std::make_shared<Mapping>(Mapping::anonymous(channels.slots * outgoing_slot_bytes()));
  return host_ring = {memory->bytes(), memory};
}

}  // namespace reshard
