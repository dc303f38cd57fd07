#pragma once

#include <memory>
#include <span>
#include <string>
#include <thread>

#include "backends/devices/cuda/gpu.h"
#include "backends/transports/nccl/nccl_abi.h"
#include "interface/support/deadline.h"

namespace reshard::cuda {

/// Such as "2.28.9". Loads NCCL, or throws a SystemError that says why it cannot be used.
[[nodiscard]] std::string nccl_version();
/// Made by one rank, which then listens for the others.
[[nodiscard]] nccl::Id make_nccl_id(const Gpu& gpu);

/// A non-blocking NCCL communicator of our own, with its stream. Failures are SystemErrors.
class Communicator {
 public:
  struct Transfer {
    enum class Way { send, receive };

    Way way = Way::send;
    int rank = 0;
    Memory bytes;
  };

  /// Begins to join. No two ranks may have the same GPU.
  Communicator(const Gpu& gpu, const nccl::Id& id, int ranks, int rank);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(nullptr); }

  /// Whether the last call has taken effect. Only then are its transfers on the stream, and may another call be made.
  /// Throws if anything has failed, earlier transfers included.
  [[nodiscard]] bool is_ready();
  /// Starts `transfers` as one group, in which none waits for another.
  void start(std::span<const Transfer> transfers);
  [[nodiscard]] Stream stream() const;

  /// Has the transfers aborted at `deadline`, even if this thread is then stuck in a wait for them.
  void expire_at(Deadline deadline);
  /// Ends the communicator and its transfers, without the other ranks. `buffers` are kept until the stream has emptied.
  /// NCCL may block for good in this, so it is left to a thread that is waited for only so long.
  void abort(std::shared_ptr<void> buffers, Seconds timeout = Seconds(10)) noexcept;

 private:
  struct Shared;

  static void keep_watch(const Gpu& gpu, const std::shared_ptr<Shared>& shared);

  const Gpu& gpu_;
  std::shared_ptr<Shared> shared_;
  std::thread watchdog_;
  bool is_settled_ = false;  ///< Whether the last call is known to have taken effect.
};

}  // namespace reshard::cuda
