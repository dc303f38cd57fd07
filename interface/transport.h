#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "interface/waiting.h"

namespace reshard {

/// No ring has more slots than this.
constexpr int kMaxSlots = 64;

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
};

/// The control plane: the processes of a job, and small ordered messages between them.
class ControlPlane {
 public:
  virtual ~ControlPlane() = default;

  [[nodiscard]] virtual int process() const = 0;
  [[nodiscard]] virtual int processes() const = 0;

  /// Returns false if the message could not be handed over by `deadline`.
  [[nodiscard]] virtual bool send(int peer, std::string_view message, Deadline deadline) = 0;
  /// Puts the next message from `peer` into `message`, or returns false if none has come.
  /// `deadline` bounds the wait for the rest of a long message.
  [[nodiscard]] virtual bool try_receive(int peer, std::string& message, Deadline deadline) = 0;

  /// The data plane that reaches every process, as a Report names it.
  [[nodiscard]] virtual std::string_view network_name() const = 0;
  /// Opens it, with `slots` slots each way and room for incoming buckets of `incoming_bytes`.
  [[nodiscard]] virtual std::unique_ptr<Transport> open_network(int slots, std::size_t incoming_bytes) = 0;

  /// After a missed deadline, messages may still be in flight, and nothing more can be agreed.
  void mark_broken() { broken_ = true; }
  [[nodiscard]] bool broken() const { return broken_; }

 private:
  bool broken_ = false;
};

}  // namespace reshard
