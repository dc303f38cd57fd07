#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "backends/transports/cuda_ipc/ring.h"
#include "backends/transports/nccl/communicator.h"
#include "interface/transport.h"

namespace reshard::cuda {

/// The transfers of one NCCL group. Every process derives its groups from one global order of buckets, and cuts them
/// at the same places. So the first group that has not ended has begun on all its ranks, and waits for no other.
struct NcclGroup {
  struct Leg {
    enum class Kind {
      send,
      receive,
      for_proxied,  ///< Received for a process on the same GPU, which cannot join too.
    };

    Kind kind = Kind::send;
    int rank = 0;
    std::size_t index = 0;  ///< Of the bucket among its pass's of that kind.
    std::size_t bytes = 0;

    [[nodiscard]] Communicator::Transfer::Way way() const {
      return kind == Kind::send ? Communicator::Transfer::Way::send : Communicator::Transfer::Way::receive;
    }
  };

  std::vector<Leg> legs;
  /// How far the emitter must have come. This takes in the earlier buckets of other transports, since a group blocks
  /// the GPU, and with it all that is queued later if streams share a hardware queue, as under Megatron's settings.
  BucketProgress needs;
};

/// Buckets between hosts, straight from one GPU's ring to another's.
class NcclTransport final : public Transport {
 public:
  struct Plan {
    std::map<const Pass*, std::vector<NcclGroup>> groups;
    std::vector<int> members;  ///< The process of each rank.
    Ring::Stretch incoming;
    Ring::Stretch for_proxied;
    int proxied = 0;
    std::shared_ptr<Transport> to_proxied;
  };

  /// `communicator` is ready. Keeps references to `ring` and `channels`.
  NcclTransport(std::unique_ptr<Communicator> communicator, const Ring& ring, const Channels& channels, Plan plan);

  [[nodiscard]] bool takes_gpu_memory() const override { return true; }

  // These only take note. The transfers start in advance().

  void write_header(int slot, Memory bucket, const std::byte* header) override;
  void send(int /*peer*/, int slot, ConstMemory /*bucket*/) override { is_sent_[slot] = false; }
  [[nodiscard]] bool released(int /*peer*/, int slot) override { return is_sent_[slot]; }
  void expect(int /*peer*/, int slot, std::size_t /*bytes*/) override { landed_[slot] = {}; }
  [[nodiscard]] ConstMemory arrived(int /*peer*/, int slot) override { return landed_[slot]; }
  [[nodiscard]] const std::byte* header_of(int slot, ConstMemory bucket) override;
  void release(int /*peer*/, int /*slot*/) override {}

  void begin(const Pass& pass, const UpdateContext& update) override;
  bool advance(const BucketProgress& progress) override;
  [[nodiscard]] bool is_done() const override { return at_.ended == groups_.size(); }
  void fail_if_waiting_for_peer() const override;
  void abandon() noexcept override;

 private:
  using Leg = NcclGroup::Leg;

  struct Progress {
    std::size_t started = 0;    // This pass's groups: handed to NCCL,
    std::size_t queued = 0;     // on the stream,
    std::size_t ended = 0;      // and done.
    std::size_t handed_on = 0;  // Buckets of all passes so far: handed to the proxied process,
    std::size_t returned = 0;   // and released by it.

    bool operator==(const Progress&) const = default;
  };

  void advance_groups(const BucketProgress& progress);
  [[nodiscard]] bool may_start(const NcclGroup& group, const BucketProgress& progress) const;
  void start(const NcclGroup& group);
  void queue_ending(const NcclGroup& group, const Event& event);
  void end(const NcclGroup& group);

  [[nodiscard]] int slot_of(std::size_t index) const { return static_cast<int>(index % ring_.slots()); }
  [[nodiscard]] int slot_of(const Leg& leg) const;
  [[nodiscard]] Memory bucket_of(const Leg& leg) const;
  [[nodiscard]] Memory pinned_header(Leg::Kind kind, int slot) const;

  const Gpu& gpu_;
  const Ring& ring_;
  const Channels& channels_;
  Plan plan_;
  Allocation headers_;
  std::vector<Event> events_;
  std::vector<Communicator::Transfer> transfers_;
  std::unique_ptr<Communicator> communicator_;
  std::span<const NcclGroup> groups_;  ///< Of this pass.
  Progress at_;
  /// In earlier passes. The proxied process may still be reading them, so their slots do not start again from 0.
  std::size_t handed_on_before_ = 0;
  Deadline deadline_;
  std::array<bool, kMaxSlots> is_sent_{};
  std::array<ConstMemory, kMaxSlots> landed_{};
};

}  // namespace reshard::cuda
