#pragma once

#include <exception>
#include <optional>
#include <span>

#include "interface/transport.h"
#include "resharder/update/group_buffers.h"

namespace reshard {

/// Runs one process's passes: packs, sends, unpacks and copies locally, all overlapped, and with no
/// barrier. It is the only code that orders the movement of bytes, whatever the device and transports.
class Emitter {
 public:
  struct Result {
    TrafficStats traffic;
    Clock::duration waited{};  ///< With nothing to do but wait for other processes.
    bool is_complete = true;   ///< No sender has failed, and withheld a bucket.
  };

  /// Keeps references to all. Without `groups`, every pass must have just one step.
  Emitter(const Channels& channels, Device& device, GroupBuffers* groups = nullptr)
      : channels_(channels), device_(device), groups_(groups) {}

  /// Returns once every byte for this process has landed, and every bucket that it sent has been released.
  /// If the device or a sink fails, the peers are still seen through to the end before that is thrown.
  /// Throws PeerError at the deadline. Never returns while a batch may still touch the buffers.
  Result run(std::span<const Pass> passes, const UpdateContext& update);

 private:
  /// How far a list has come: each count trails the one before it.
  struct Progress {
    std::size_t claimed = 0;   // Incoming only: expected from the transport.
    std::size_t launched = 0;  // On the device.
    std::size_t finished = 0;  // Off the device, and passed on.
    std::size_t freed = 0;     // Outgoing only: released by all readers.

    [[nodiscard]] std::size_t running() const { return launched - finished; }
    bool operator==(const Progress&) const = default;
  };

  struct State {
    Progress outgoing;
    Progress incoming;
    Progress local;
    int step = 0;  // The first that is not complete.

    [[nodiscard]] std::size_t running() const { return outgoing.running() + incoming.running() + local.running(); }
    bool operator==(const State&) const = default;
  };

  void run_pass(const Pass& pass);
  [[nodiscard]] bool is_done() const;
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

  const Channels& channels_;
  Device& device_;
  GroupBuffers* groups_;

  UpdateContext update_;
  const Pass* pass_ = nullptr;
  State state_;
  std::exception_ptr failure_;
  Result result_;
};

}  // namespace reshard
