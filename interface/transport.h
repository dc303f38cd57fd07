#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/process_group.h>

#include "interface/device.h"
#include "interface/pass.h"
#include "interface/support/deadline.h"

namespace reshard {

/// No ring has more slots than this.
constexpr int kMaxSlots = 64;
/// Every bucket begins with a header of this size.
constexpr std::size_t kHeaderBytes = 64;

/// Precedes each bucket's bytes.
struct alignas(kHeaderBytes) BucketHeader {
  enum class Encoding : std::uint64_t {
    plain,
    withheld,  ///< The sender has failed. It still sends each bucket, so that nobody waits for it.
    base,      ///< Plain, and kept by both ends for the next update's changes.
    changes,   ///< As in backends/transports/delta/delta_code.h.
  };

  std::uint64_t epoch = 0;  ///< Names the connection.
  Version version = 0;
  std::uint64_t id = 0;
  std::int64_t bytes = 0;
  Encoding encoding = Encoding::plain;
  std::uint64_t coded_bytes = 0;  ///< What follows in place of `bytes`, unless it is plain or withheld.
};

static_assert(sizeof(BucketHeader) == kHeaderBytes);

/// What one process exchanges with others in an update. A bucket's bytes count once for each reader.
struct TrafficStats {
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  std::int64_t buckets_sent = 0;

  TrafficStats operator+(const TrafficStats& other) const {
    return {bytes_sent + other.bytes_sent, bytes_received + other.bytes_received, buckets_sent + other.buckets_sent};
  }

  TrafficStats operator-(const TrafficStats& other) const {
    return {bytes_sent - other.bytes_sent, bytes_received - other.bytes_received, buckets_sent - other.buckets_sent};
  }
};

/// What the passes of one update share.
struct UpdateContext {
  Version version = 0;
  std::span<const Location> buffers;
  std::span<PartialDigest> partials;
  Deadline deadline;
  bool follows_commit = false;  ///< The last update that streamed was committed, so all that it sent has arrived.
};

/// How many of a process's buckets have come how far, in one pass.
struct BucketProgress {
  std::size_t sent = 0;
  std::size_t expected = 0;
  std::size_t unpacked = 0;
};

/// The data plane: carries buckets between this process and its peers, in order for each pair.
/// No call blocks or allocates. Each side numbers its slots itself, and has one bucket in each at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Starts sending `bucket`, which lies in outgoing slot `slot` of the ring. It may go to several peers.
  virtual void send(int peer, int slot, std::span<const std::byte> bucket) = 0;
  /// Whether `peer` has finished with the bucket in outgoing slot `slot`.
  [[nodiscard]] virtual bool released(int peer, int slot) = 0;

  /// Assigns the next bucket from `peer`, of `bytes` bytes, to incoming slot `slot`.
  virtual void expect(int peer, int slot, std::size_t bytes) = 0;
  /// That bucket, or nothing while it is on its way.
  [[nodiscard]] virtual std::span<const std::byte> arrived(int peer, int slot) = 0;
  /// Gives it back. Buckets are released in the order in which they were expected.
  virtual void release(int peer, int slot) = 0;

  // The host writes and reads headers, so a transport whose buckets are on a GPU keeps them somewhere else.

  [[nodiscard]] virtual bool takes_gpu_memory() const { return false; }
  /// Comes before any send() of the bucket, by any transport.
  virtual void write_header(int /*slot*/, std::span<std::byte> bucket, const std::byte* header) {
    std::memcpy(bucket.data(), header, kHeaderBytes);
  }
  /// Of the `bucket` that has arrived in `slot`.
  [[nodiscard]] virtual const std::byte* header_of(int /*slot*/, std::span<const std::byte> bucket) {
    return bucket.data();
  }

  // The rest is for a transport that has work of its own to do on the emitter's thread.

  /// Before each pass. Peers may still be in the one before, or in this one already.
  virtual void begin(const Pass& /*pass*/, const UpdateContext& /*update*/) {}
  /// Moves its transfers on. Returns whether anything happened.
  virtual bool advance(const BucketProgress& /*progress*/) { return false; }
  /// Whether it has buckets that peers will get only after another advance().
  [[nodiscard]] virtual bool is_holding_back() const { return false; }
  /// Whether it has finished what it does in this pass for other processes.
  [[nodiscard]] virtual bool is_done() const { return true; }
  /// After the last pass, once the device has finished with the partial digests. Returns the bytes that it has spared.
  virtual TrafficStats finish() { return {}; }
  /// At the deadline: throws a PeerError, if it is a peer that holds things up.
  virtual void fail_if_waiting_for_peer() const {}
  /// The update has been given up. Takes its transfers off the device, and is of no more use.
  virtual void abandon() noexcept {}
};

/// What the emitter sends buckets through. Only the ring's address may change between updates.
struct Channels {
  std::uint64_t epoch = 0;  ///< Names the connection.
  ControlPlane* control = nullptr;
  int slots = 1;                              ///< Buckets in flight each way, up to kMaxSlots.
  std::span<std::byte> ring = {};             ///< `slots` equal slots, aligned, each with room for any outgoing bucket.
  std::vector<Transport*> transport_to = {};  ///< By process.
  /// All of them, those that are wrapped included, in the order in which they were opened.
  std::vector<std::shared_ptr<Transport>> transports = {};
};

/// Runs part of a transfer. One that fails leaves its two ends out of step for good, which is what a PeerError says.
template <class Action>
decltype(auto) on_link(std::string_view link, Action action) {
  try {
    return action();
  } catch (const SystemError& error) {
    fail<PeerError>("a transfer through {} failed: {}", link, error.what());
  }
}

struct NetworkNeeds {
  int slots = 1;                   ///< Each way.
  std::size_t incoming_bytes = 0;  ///< Of the largest bucket that will come.
  /// The memory that buckets are sent from. A transport that cannot call a send off keeps this alive.
  std::shared_ptr<const void> ring;
  std::vector<int> peers;  ///< Those that buckets go to or come from. Each has this process among its own.
};

/// The control plane: the processes of a job, and small ordered messages between them.
class ControlPlane {
 public:
  virtual ~ControlPlane() = default;

  [[nodiscard]] virtual int process() const = 0;
  [[nodiscard]] virtual int processes() const = 0;
  /// What errors call a process.
  [[nodiscard]] virtual std::string name_of(int process) const { return fmt::format("process {}", process); }

  /// Returns false if the message could not be handed over by `deadline`.
  [[nodiscard]] virtual bool send(int peer, std::string_view message, Deadline deadline) = 0;
  /// Puts the next message from `peer` into `message`, or returns false if none has come.
  /// `deadline` bounds the wait for the rest of a long message.
  [[nodiscard]] virtual bool try_receive(int peer, std::string& message, Deadline deadline) = 0;

  /// Throws PeerError if there is no point in going on, as when a process is known to be gone. Cheap to call often.
  virtual void watch() {}

  /// Opens the data plane that reaches every process, on whatever host. Involves no other process.
  [[nodiscard]] virtual std::unique_ptr<Transport> open_network(const NetworkNeeds& needs) = 0;

  /// After a missed deadline, messages may still be in flight, and nothing more can be agreed.
  void mark_broken() { broken_ = true; }
  [[nodiscard]] bool broken() const { return broken_; }

 private:
  bool broken_ = false;
};

[[nodiscard]] ProcessGroup group_over(std::shared_ptr<ControlPlane> control);
[[nodiscard]] ControlPlane& control_of(const ProcessGroup& group);

}  // namespace reshard
