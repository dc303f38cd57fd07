#pragma once

#include <array>
#include <optional>

#include "backends/transports/cuda_ipc/ring.h"
#include "interface/transport.h"

namespace reshard::cuda {

/// Buckets between GPUs of one host, with no copy between pack and unpack: readers have the sender's ring open.
///
/// Only a notification travels, over a host transport, and only once the sender's host has seen the pack's event. The
/// release comes back likewise. So no stream ever waits for another process, which it could not do with a deadline.
class IpcTransport final : public Transport {
 public:
  /// The room that each slot needs in the host transport's ring.
  static constexpr std::size_t kNotificationBytes = 2 * kHeaderBytes;

  /// `notifications` sends from `notification_ring`. With a `relay`, every bucket comes from that process, whoever
  /// first sent it.
  IpcTransport(const Ring& ring, std::shared_ptr<Transport> notifications, Memory notification_ring,
               std::optional<int> relay = {})
      : ring_(ring), notifications_(std::move(notifications)), notification_ring_(notification_ring), relay_(relay) {}

  void write_header(int slot, Memory bucket, const std::byte* header) override;
  void send(int peer, int slot, ConstMemory bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override { return notifications_->released(peer, slot); }

  void expect(int peer, int slot, std::size_t bytes) override;
  [[nodiscard]] ConstMemory arrived(int peer, int slot) override;
  [[nodiscard]] const std::byte* header_of(int slot, ConstMemory bucket) override;
  void release(int peer, int slot) override { notifications_->release(relay_.value_or(peer), slot); }

 private:
  struct Notification {
    std::array<std::byte, kHeaderBytes> header;
    std::uint64_t offset;  // In the sender's ring.
    std::uint64_t bytes;
  };

  const Ring& ring_;
  std::shared_ptr<Transport> notifications_;
  Memory notification_ring_;
  std::optional<int> relay_;
  std::array<Notification, kMaxSlots> arrived_{};
};

}  // namespace reshard::cuda
