#pragma once

#include <array>
#include <optional>

#include "backends/transports/cuda_ipc/ring.h"
#include "backends/transports/shm/shm_transport.h"

namespace reshard::cuda {

/// Buckets between GPUs of one host, with no copy between pack and unpack: readers have the sender's ring open.
///
/// Only a notification travels, through shared memory, and only once the sender's host has seen the pack's event. The
/// release comes back likewise. So no stream ever waits for another process, which it could not do with a deadline.
class IpcTransport final : public Transport {
 public:
  /// With a `proxy`, every bucket comes from that process, whoever first sent it.
  IpcTransport(const Ring& ring, const ControlPlane& control, std::optional<int> proxy = {})
      : ring_(ring),
        notifications_(control.process(), control.processes(), ring.slots() * kNotificationBytes),
        proxy_(proxy) {}

  /// They must be joined to the peers' before the first bucket, and the senders' rings opened.
  [[nodiscard]] shm::ShmTransport& notifications() { return notifications_; }

  [[nodiscard]] bool takes_gpu_memory() const override { return true; }
  void write_header(int slot, Memory bucket, const std::byte* header) override;
  void send(int peer, int slot, ConstMemory bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override { return notifications_.released(peer, slot); }

  void expect(int peer, int slot, std::size_t bytes) override;
  [[nodiscard]] ConstMemory arrived(int peer, int slot) override;
  [[nodiscard]] const std::byte* header_of(int slot, ConstMemory bucket) override;
  void release(int peer, int slot) override { notifications_.release(proxy_.value_or(peer), slot); }

 private:
  static constexpr std::size_t kNotificationBytes = 2 * kHeaderBytes;

  struct Notification {
    std::array<std::byte, kHeaderBytes> header;
    std::uint64_t offset;  // In the sender's ring.
    std::uint64_t bytes;
  };

  const Ring& ring_;
  shm::ShmTransport notifications_;
  std::optional<int> proxy_;
  std::array<Notification, kMaxSlots> arrived_{};
};

}  // namespace reshard::cuda
