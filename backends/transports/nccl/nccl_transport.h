#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/transports/cuda_ipc/ring.h"
#include "backends/transports/host_bounce/host_bounce_transport.h"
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
      relay,  ///< Received for the proxied rank: a process on the same GPU, which cannot join too.
    };

    Kind kind = Kind::send;
    int rank = 0;
    std::size_t index = 0;  ///< Of the bucket among the outgoing, the incoming, or those that are relayed.
    std::size_t bytes = 0;
  };

  std::vector<Leg> legs;
  /// How far the emitter must have come. This takes in the earlier buckets of other transports, since a group blocks
  /// the GPU, and with it all that is queued later if streams share a hardware queue, as under Megatron's settings.
  BucketProgress needs;
  bool is_frozen = false;  ///< Its buckets are those of frozen tensors. Such groups come first.
};

/// Buckets between hosts, straight from one GPU's ring to another's.
class NcclTransport final : public Transport, public ProgressEngine {
 public:
  struct Plan {
    std::vector<NcclGroup> groups;
    std::vector<std::string> names;  ///< What errors call each rank.
    Seconds timeout{};               ///< Of an update.
    int slots = 1;
    Ring::Stretch outgoing;
    Ring::Stretch incoming;
    Ring::Stretch relayed;
    int proxied = 0;
    std::string proxied_name;
    Transport* to_proxied = nullptr;
  };

  /// `communicator` is ready. Keeps a reference to `ring`.
  NcclTransport(const Gpu& gpu, std::unique_ptr<Communicator> communicator, const Ring& ring, Plan plan);

  /// No group starts while `host_bounce` has buckets to hand on. A sink may wait for the whole GPU, and so for the
  /// group, whose other end may be waiting for those buckets.
  void give_way_to(const HostBounceTransport& host_bounce) { host_bounce_ = &host_bounce; }

  // These only take note. The transfers start in advance().

  void write_header(int slot, Memory bucket, const std::byte* header) override;
  void send(int /*peer*/, int slot, ConstMemory /*bucket*/) override { is_sent_[slot] = false; }
  [[nodiscard]] bool released(int /*peer*/, int slot) override { return is_sent_[slot]; }
  void expect(int /*peer*/, int slot, std::size_t /*bytes*/) override { landed_[slot] = {}; }
  [[nodiscard]] ConstMemory arrived(int /*peer*/, int slot) override { return landed_[slot]; }
  [[nodiscard]] const std::byte* header_of(int slot, ConstMemory bucket) override;
  void release(int /*peer*/, int /*slot*/) override {}

  void begin(bool skips_frozen) override;
  bool advance(const BucketProgress& progress) override;
  [[nodiscard]] bool is_done() const override { return at_.ended == plan_.groups.size(); }
  void fail_if_waiting_for_peer() const override;
  void abandon() noexcept override;

 private:
  using Leg = NcclGroup::Leg;

  struct Progress {
    std::size_t started = 0;   // Groups: handed to NCCL,
    std::size_t queued = 0;    // on the stream,
    std::size_t ended = 0;     // and done.
    std::size_t relayed = 0;   // Buckets: handed to the proxied rank,
    std::size_t returned = 0;  // and released by it.

    bool operator==(const Progress&) const = default;
  };

  void advance_groups(const BucketProgress& progress);
  [[nodiscard]] bool may_start(const NcclGroup& group, const BucketProgress& progress) const;
  void start(const NcclGroup& group);
  void queue_ending(const NcclGroup& group, const Event& event);
  void end(const NcclGroup& group);

  [[nodiscard]] int slot_of(std::size_t index) const { return static_cast<int>(index % plan_.slots); }
  [[nodiscard]] Memory bucket_of(const Leg& leg) const;
  [[nodiscard]] Memory pinned_header(Leg::Kind kind, int slot) const;

  const Gpu& gpu_;
  const Ring& ring_;
  Plan plan_;
  const HostBounceTransport* host_bounce_ = nullptr;
  Allocation headers_;
  std::vector<Event> events_;
  std::vector<Communicator::Transfer> transfers_;
  std::unique_ptr<Communicator> communicator_;
  Progress at_;
  Deadline deadline_;
  std::array<bool, kMaxSlots> is_sent_{};
  std::array<ConstMemory, kMaxSlots> landed_{};
};

}  // namespace reshard::cuda
