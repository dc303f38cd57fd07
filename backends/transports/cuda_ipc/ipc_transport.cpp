#include "backends/transports/cuda_ipc/ipc_transport.h"

#include <cstring>

#include "interface/support/fail.h"

namespace reshard::cuda {

void IpcTransport::write_header(int slot, Memory bucket, const std::byte* header) {
  static_assert(sizeof(Notification) <= kNotificationBytes);
  Notification notification{{}, static_cast<std::uint64_t>(bucket.data() - ring_.own().bytes.data()), bucket.size()};
  std::memcpy(notification.header.data(), header, kHeaderBytes);
  std::memcpy(&notifications_.ring()[slot * kNotificationBytes], &notification, sizeof(notification));
}

void IpcTransport::send(int peer, int slot, ConstMemory /*bucket*/) {
  notifications_.send(peer, slot, notifications_.ring().subspan(slot * kNotificationBytes, sizeof(Notification)));
}

void IpcTransport::expect(int peer, int slot, std::size_t /*bytes*/) {
  notifications_.expect(proxy_.value_or(peer), slot, sizeof(Notification));
}

ConstMemory IpcTransport::arrived(int peer, int slot) {
  const int sender = proxy_.value_or(peer);
  const ConstMemory written = notifications_.arrived(sender, slot);
  if (written.empty()) return {};
  if (written.size() != sizeof(Notification))
    fail<PeerError>("process {} sent a notification of {} bytes", sender, written.size());
  Notification& notification = arrived_[slot];
  std::memcpy(&notification, written.data(), sizeof(notification));
  const ConstMemory ring = ring_.of(sender);
  if (notification.offset > ring.size() || notification.bytes > ring.size() - notification.offset ||
      notification.bytes < kHeaderBytes) {
    fail<PeerError>("process {} sent {} bytes at {}, outside its ring of {}", sender, notification.bytes,
                    notification.offset, ring.size());
  }
  return ring.subspan(notification.offset, notification.bytes);
}

const std::byte* IpcTransport::header_of(int slot, ConstMemory /*bucket*/) { return arrived_[slot].header.data(); }

}  // namespace reshard::cuda
