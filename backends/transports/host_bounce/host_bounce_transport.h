#pragma once

#include <array>
#include <vector>

#include "backends/devices/cuda/gpu.h"
#include "interface/transport.h"

namespace reshard::cuda {

/// Carries a GPU's buckets over host transports, through pinned memory. On the wire they are as the CPU's are, so the
/// peer need not have a GPU.
class HostBounceTransport final : public Transport {
 public:
  /// `carriers` has the host transport to each process, if any, and they send from `host_ring`.
  HostBounceTransport(const Gpu& gpu, std::vector<Transport*> carriers, Memory host_ring, int slots,
                      std::size_t incoming_bytes);

  [[nodiscard]] bool takes_gpu_memory() const override { return true; }
  void write_header(int slot, Memory bucket, const std::byte* header) override;
  void send(int peer, int slot, ConstMemory bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override;

  void expect(int peer, int slot, std::size_t bytes) override;
  /// The kernel unpacks straight from pinned memory.
  [[nodiscard]] ConstMemory arrived(int peer, int slot) override;
  void release(int peer, int slot) override { carriers_[peer]->release(peer, slot); }

  bool advance(const BucketProgress& progress) override;
  [[nodiscard]] bool is_holding_back() const override { return handed_on_ < started_; }
  void abandon() noexcept override;

 private:
  struct Outgoing {
    Event downloaded;
    std::size_t bytes = 0;
    std::vector<int> readers;  // That it has yet to be handed on to.
  };

  [[nodiscard]] Memory slot_in(Memory ring, int slot) const;

  const Gpu& gpu_;
  std::vector<Transport*> carriers_;
  Memory host_ring_;
  std::shared_ptr<void> pin_;
  Allocation received_;
  OwnedStream stream_;
  std::vector<Outgoing> outgoing_;
  std::array<int, kMaxSlots> downloading_{};  ///< Slots, in the order in which they must go on.
  std::size_t started_ = 0;
  std::size_t handed_on_ = 0;
  std::array<ConstMemory, kMaxSlots> landed_{};
};

}  // namespace reshard::cuda
