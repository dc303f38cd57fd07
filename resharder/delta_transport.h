#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include <reshard/sink.h>

#include "interface/posix.h"
#include "resharder/bucket_header.h"
#include "resharder/schedule.h"

namespace reshard {

/// Sends only what has changed in each bucket, over other transports, whose buckets must be in host memory.
///
/// Both ends keep a snapshot of each bucket, and the receiver unpacks from its own. So a sink is always written whole,
/// and the digest is of all of it, whatever the engine has done to its weights in between.
class DeltaTransport final : public Transport {
 public:
  /// `carriers` are by process. Keeps a reference to `control`.
  DeltaTransport(const Schedule& schedule, std::vector<Transport*> carriers, const ControlPlane& control);

  /// Before each update. Unless the last one was committed, the ends may differ, and this one goes whole.
  void begin(bool follows_commit);

  /// What this update has spared so far. A bucket counts once for each reader.
  [[nodiscard]] std::int64_t spared_sending() const { return spared_sending_; }
  [[nodiscard]] std::int64_t spared_receiving() const { return spared_receiving_; }
  [[nodiscard]] std::int64_t host_bytes() const { return std::ssize(memory_.bytes()); }

  void send(int peer, int slot, ConstMemory bucket) override;
  [[nodiscard]] bool released(int peer, int slot) override { return carriers_[peer]->released(peer, slot); }
  void expect(int peer, int slot, std::size_t bytes) override;
  [[nodiscard]] ConstMemory arrived(int peer, int slot) override;
  void release(int peer, int slot) override { carriers_[peer]->release(peer, slot); }

 private:
  void encode(BucketHeader& header, Memory payload);
  [[nodiscard]] ConstMemory decode(int peer, ConstMemory bucket);

  std::vector<Transport*> carriers_;
  const ControlPlane& control_;
  Mapping memory_;
  Memory code_;
  std::unordered_map<std::uint64_t, Memory> sent_;      // By the bucket's id,
  std::unordered_map<std::uint64_t, Memory> received_;  // and here with room for a header.
  std::array<ConstMemory, kMaxSlots> decoded_;
  bool has_base_ = false;
  std::int64_t spared_sending_ = 0;
  std::int64_t spared_receiving_ = 0;
};

}  // namespace reshard
