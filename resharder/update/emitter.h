#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <vector>

#include "interface/bucket_header.h"
#include "interface/device.h"
#include "interface/traffic_stats.h"
#include "interface/transport.h"
#include "resharder/plan/schedule.h"

namespace reshard {

class DeltaTransport;

/// What the emitter sends buckets through. Only the ring's address may change between updates.
struct Channels {
  std::uint64_t epoch = 0;
  int slots = 1;                       ///< Buckets in flight each way, up to kMaxSlots.
  std::span<std::byte> ring;           ///< Aligned, and `slots` times slot_bytes(schedule.outgoing) long.
  std::vector<Transport*> transports;  ///< The one that reaches each process.
  ControlPlane* control = nullptr;
  std::vector<ProgressEngine*> progress_engines = {};
  DeltaTransport* deltas = nullptr;  ///< If the buckets pass through one.
};

/// The room that one of `buckets` may need, with its header.
[[nodiscard]] std::size_t slot_bytes(std::span<const Bucket> buckets);

/// Receives the groups of an update, in order.
class GroupReceiver {
 public:
  virtual ~GroupReceiver() = default;
  /// How many groups can be in the making at once.
  [[nodiscard]] virtual int groups_at_once() const = 0;
  virtual void deliver(int step) = 0;
};

/// Runs one process's schedule: packs, sends, unpacks and copies locally, all overlapped, and with no
/// barrier. It is the only code that orders the movement of bytes, whatever the device and transports.
class Emitter {
 public:
  /// Keeps references to all.
  Emitter(const Schedule& schedule, const Channels& channels, Device& device, GroupReceiver& receiver);

  /// Returns once every byte for this process has landed, and every bucket that it sent has been released.
  /// If the device or the receiver fails, the peers are still seen through to the end before that is thrown.
  /// Throws PeerError at the deadline. Never returns while a batch may still touch `buffers`.
  /// If one process `skips_frozen` tensors, all must.
  void run(Version version, std::span<const Location> buffers, std::span<PartialDigest> partials, Deadline deadline,
           bool skips_frozen = false);
  /// How long the last run had nothing to do but wait for other processes.
  [[nodiscard]] Clock::duration waited() const { return waited_; }
  /// The buckets of the last run, before any coding.
  [[nodiscard]] TrafficStats traffic() const { return traffic_; }

 private:
  /// How far a list has come: each count trails the one before it.
  struct Progress {
    std::size_t claimed = 0;   // Incoming only: expected from the transport.
    std::size_t launched = 0;  // On the device.
    std::size_t finished = 0;  // Off the device, and passed on.
    std::size_t freed = 0;     // Outgoing only: released by all readers.

    bool operator==(const Progress&) const = default;
  };

  struct State {
    Progress outgoing;
    Progress incoming;
    Progress local;
    int step = 0;  // The first that is not complete.

    bool operator==(const State&) const = default;
  };

  [[nodiscard]] bool is_done() const;
  [[nodiscard]] bool is_device_idle() const;
  /// Returns whether anything happened.
  bool advance();
  void advance_outgoing();
  void advance_incoming();
  void advance_local();
  void advance_steps();

  void launch(const Task& task, std::byte* bucket, int event);
  void check_header(const Bucket& bucket, int slot, std::span<const std::byte> arrived);
  [[nodiscard]] bool healthy();
  [[nodiscard]] bool may_write(const Task& task) const;
  [[nodiscard]] int slot_of(std::size_t index) const { return static_cast<int>(index % channels_.slots); }
  [[nodiscard]] std::span<std::byte> outgoing_slot(std::size_t index) const;
  /// A reader that still holds the `index`-th outgoing bucket.
  [[nodiscard]] std::optional<int> holder_of(std::size_t index) const;
  void fail_if_waiting_for_peer() const;

  const Schedule& schedule_;
  const Channels& channels_;
  Device& device_;
  GroupReceiver& receiver_;

  Version version_ = 0;
  std::span<const Location> buffers_;
  std::span<PartialDigest> partials_;
  State state_;
  std::exception_ptr failure_;
  bool withheld_ = false;
  Clock::duration waited_{};
  TrafficStats traffic_;
};

}  // namespace reshard
