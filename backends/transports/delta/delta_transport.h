#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include <reshard/sink.h>

#include "backends/transports/delta/running_digest.h"
#include "interface/support/posix.h"
#include "interface/transport.h"

namespace reshard {

/// Sends only what has changed in each bucket, over other transports, whose buckets must be in host memory.
///
/// Both ends keep a snapshot of each bucket. The sender's digest follows the changes. The receiver unpacks from its
/// snapshot, so a sink is written and digested whole, whatever the engine has done to its weights in between.
class DeltaTransport final : public Transport {
 public:
  /// `carriers` are by process. Keeps a reference to `control`.
  DeltaTransport(std::span<const Pass* const> passes, std::vector<Transport*> carriers, const ControlPlane& control);

  [[nodiscard]] std::size_t host_bytes() const;

  /// Unless the update follows a commit, the two ends' snapshots may differ, and it goes whole.
  void begin(const Pass& pass, const UpdateContext& update) override;
  /// Adds what was sent to the partial digests.
  TrafficStats finish() override;

  void send(int peer, int slot, ConstMemory bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override { return carriers_[peer]->released(peer, slot); }
  void expect(int peer, int slot, std::size_t bytes) override;
  [[nodiscard]] ConstMemory arrived(int peer, int slot) override;
  void release(int peer, int slot) override { carriers_[peer]->release(peer, slot); }

 private:
  struct Outgoing {
    Memory snapshot;
    RunningDigest digest;
    bool is_sent = false;  // In this update.
  };

  void encode(BucketHeader& header, Memory payload);
  [[nodiscard]] ConstMemory decode(int peer, ConstMemory bucket);

  std::vector<Transport*> carriers_;
  const ControlPlane& control_;
  Mapping memory_;
  Memory code_;
  Memory units_;
  std::unordered_map<std::uint64_t, Outgoing> outgoing_;  // By the bucket's id.
  std::unordered_map<std::uint64_t, Memory> incoming_;    // Snapshots, with room for a header.
  std::array<ConstMemory, kMaxSlots> decoded_;
  UpdateContext update_;
  bool is_coding_ = false;  // In this pass.
  TrafficStats spared_;
};

}  // namespace reshard
