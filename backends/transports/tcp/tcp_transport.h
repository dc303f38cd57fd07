#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <thread>
#include <vector>

#include <poll.h>

#include "interface/support/posix.h"
#include "interface/transport.h"

namespace reshard::tcp {

/// Carries buckets over stream sockets that someone else has connected, one to each peer. A bucket follows its length.
/// A thread of its own moves the bytes, so the link stays busy while the caller packs, or waits for a sink.
class TcpTransport final : public Transport {
 public:
  TcpTransport(const ControlPlane& control, NetworkNeeds needs);
  TcpTransport(const TcpTransport&) = delete;
  TcpTransport& operator=(const TcpTransport&) = delete;
  /// Ends the transfers that are under way.
  ~TcpTransport() override;

  [[nodiscard]] const std::vector<int>& peers() const { return needs_.peers; }
  /// Once, before the first bucket. `sockets` are in the order of peers().
  void start(std::vector<Descriptor>&& sockets);

  void send(int peer, int slot, std::span<const std::byte> bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override;
  void expect(int peer, int slot, std::size_t bytes) override;
  [[nodiscard]] std::span<const std::byte> arrived(int peer, int slot) override;
  /// The sender was free of the bucket as soon as it had been copied here.
  void release(int /*peer*/, int /*slot*/) override {}

 private:
  struct Transfer {
    std::span<std::byte> memory;
    std::uint64_t length = 0;  ///< A delta is shorter than the memory that it is expected in.
    std::size_t moved = 0;     ///< Of the length's bytes, and then the bucket's.
  };

  /// One direction of a socket. The caller posts transfers, and the thread finishes them in order.
  struct Queue {
    std::array<Transfer, kMaxSlots> transfers;
    std::array<std::uint64_t, kMaxSlots> number_in_slot{};
    std::atomic<std::uint64_t> posted = 0;
    std::atomic<std::uint64_t> finished = 0;
    std::atomic<int> error = 0;  ///< As in `errno`.

    [[nodiscard]] bool has_work() const { return finished < posted && error == 0; }
  };

  struct Link {
    Descriptor socket;
    Queue outgoing;
    Queue incoming;
  };

  void post(Queue& queue, int slot, std::span<std::byte> memory);
  [[nodiscard]] bool is_finished(const Queue& queue, int peer, int slot) const;
  void wake() const;
  void run() noexcept;
  /// Returns whether any bytes moved.
  static bool advance(Link& link, bool sends);
  void wait_for_work();

  const ControlPlane& control_;
  NetworkNeeds needs_;
  Mapping received_;
  Descriptor wake_up_;
  std::map<int, Link> links_;
  std::vector<pollfd> polled_;  ///< In the order of `links_`, and then `wake_up_`.
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace reshard::tcp
