#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/transports/shm/fd_channel.h"
#include "interface/transport.h"

namespace reshard::shm {

/// Buckets on one host, with no copy between pack and unpack: peers read them where they lie in the ring.
///
/// Each process has one segment, with its ring and a mailbox for each peer. Only its owner writes to it.
/// The segment has no name, so it does not count against /dev/shm, and goes away with its last process.
class ShmTransport final : public Transport {
 public:
  ShmTransport(int process, int processes, std::size_t ring_bytes);

  [[nodiscard]] std::span<std::byte> ring() const;
  /// What the peers need for join().
  [[nodiscard]] std::string address() const;

  /// Swaps segments with each of `peers`, which must do the same. `addresses` are by process.
  void join(std::span<const int> peers, std::span<const std::string> addresses, Deadline deadline);

  void send(int peer, int slot, std::span<const std::byte> bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override;
  void expect(int peer, int slot, std::size_t bytes) override;
  [[nodiscard]] std::span<const std::byte> arrived(int peer, int slot) override;
  void release(int peer, int slot) override;

 private:
  struct Mailbox;

  /// A peer numbers the buckets that it sends, and those that it gets, from 0.
  struct Peer {
    Mapping segment;
    std::uint64_t expected = 0;
    std::array<std::uint64_t, kMaxSlots> number_in_outgoing_slot{};
  };

  [[nodiscard]] static Mailbox& mailbox(const Mapping& segment, int peer);
  [[nodiscard]] std::size_t mailboxes_bytes() const;
  void accept(const FdChannel::Message& message);

  int process_;
  std::vector<Peer> peers_;
  Descriptor descriptor_;
  Mapping segment_;
  std::optional<FdChannel> fd_channel_;
  std::array<std::uint64_t, kMaxSlots> number_in_incoming_slot_{};
};

}  // namespace reshard::shm
