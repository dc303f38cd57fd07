#include "backends/transports/host_bounce/host_bounce_transport.h"

#include <cstring>

namespace reshard::cuda {

HostBounceTransport::HostBounceTransport(const Gpu& gpu, std::vector<Transport*> carriers, Memory host_ring, int slots,
                                         std::size_t incoming_bytes)
    : gpu_(gpu),
      carriers_(std::move(carriers)),
      host_ring_(host_ring),
      pin_(gpu.pin(host_ring)),
      received_(gpu.allocate_pinned(slots * incoming_bytes)),
      stream_(gpu.make_stream()),
      outgoing_(slots) {
  for (Outgoing& outgoing : outgoing_) {
    outgoing.downloaded = gpu.make_event();
    outgoing.readers.reserve(carriers_.size());
  }
}

Memory HostBounceTransport::slot_in(Memory ring, int slot) const {
  const std::size_t bytes = ring.size() / outgoing_.size();
  return ring.subspan(slot * bytes, bytes);
}

void HostBounceTransport::write_header(int slot, Memory /*bucket*/, const std::byte* header) {
  std::memcpy(slot_in(host_ring_, slot).data(), header, kHeaderBytes);
}

void HostBounceTransport::send(int peer, int slot, ConstMemory bucket) {
  Outgoing& outgoing = outgoing_[slot];
  outgoing.readers.push_back(peer);
  if (outgoing.readers.size() > 1) return;
  outgoing.bytes = bucket.size();
  downloading_[started_++ % kMaxSlots] = slot;
  on_link("host memory", [&] {
    gpu_.copy(slot_in(host_ring_, slot).data() + kHeaderBytes, bucket.subspan(kHeaderBytes), stream_.get());
    gpu_.record(outgoing.downloaded, stream_.get());
  });
}

bool HostBounceTransport::advance(const BucketProgress& /*progress*/) {
  const std::size_t before = handed_on_;
  for (; handed_on_ < started_; ++handed_on_) {
    const int slot = downloading_[handed_on_ % kMaxSlots];
    Outgoing& outgoing = outgoing_[slot];
    if (!on_link("host memory", [&] { return gpu_.reached(outgoing.downloaded); })) break;
    for (const int reader : outgoing.readers) {
      carriers_[reader]->send(reader, slot, slot_in(host_ring_, slot).first(outgoing.bytes));
    }
    outgoing.readers.clear();
  }
  return handed_on_ != before;
}

bool HostBounceTransport::released(int peer, int slot) {
  return outgoing_[slot].readers.empty() && carriers_[peer]->released(peer, slot);
}

void HostBounceTransport::expect(int peer, int slot, std::size_t bytes) {
  landed_[slot] = {};
  carriers_[peer]->expect(peer, slot, bytes);
}

ConstMemory HostBounceTransport::arrived(int peer, int slot) {
  if (!landed_[slot].empty()) return landed_[slot];
  // The carrier's memory is not pinned, and a copy from it by CUDA would block behind whatever the GPU is doing.
  const ConstMemory bucket = carriers_[peer]->arrived(peer, slot);
  const Memory room = slot_in(received_.bytes, slot);
  if (bucket.empty()) return {};
  if (bucket.size() > room.size()) {
    fail<PeerError>("process {} sent a bucket of {} bytes, and none has more than {}", peer, bucket.size(),
                    room.size());
  }
  std::memcpy(room.data(), bucket.data(), bucket.size());
  return landed_[slot] = room.first(bucket.size());
}

void HostBounceTransport::abandon() noexcept {
  // A GPU that reports an error has stopped.
  static_cast<void>(failure_of([&] { gpu_.finish(stream_.get()); }));
}

}  // namespace reshard::cuda
