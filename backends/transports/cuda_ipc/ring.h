#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "backends/devices/cuda/gpu.h"
#include "interface/support/deadline.h"
#include "interface/support/posix.h"

namespace reshard::cuda {

/// A process's one allocation for buckets on its GPU, and those of its peers that it has opened.
/// It comes straight from the driver, so neither PyTorch's allocator nor an engine's sleep can remap it.
class Ring {
 public:
  /// CUDA IPC shares whole blocks of this size, and a smaller allocation may have neighbours in its block.
  static constexpr std::size_t kGranule = std::size_t{2} << 20;

  /// Equal slots, side by side.
  struct Stretch {
    std::size_t offset = 0;
    std::size_t slot_bytes = 0;
  };

  /// `readers` are the processes that may open it.
  Ring(const Gpu& gpu, int process, std::size_t bytes, std::vector<int> readers);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { release(Clock::now()); }

  /// Returns the handle with which readers open it.
  [[nodiscard]] std::string allocate();
  /// Throws SystemError where CUDA IPC is denied, or the GPUs cannot reach each other.
  void open(int peer, const std::string& ring_handle);
  void close(int peer) { peers_.erase(peer); }
  /// Closes the peers' rings, and frees this one once they have closed it: by `deadline`, or else in the background.
  void release(Deadline deadline) noexcept;

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] const Allocation& own() const { return own_; }
  [[nodiscard]] Memory slot(const Stretch& stretch, int slot) const {
    return own_.bytes.subspan(stretch.offset + slot * stretch.slot_bytes, stretch.slot_bytes);
  }
  [[nodiscard]] ConstMemory of(int peer) const { return peers_.at(peer).memory.bytes; }

 private:
  /// The memory is closed before the lease ends.
  struct Opened {
    Descriptor lease;
    Allocation memory;
  };

  const Gpu& gpu_;
  int process_;
  std::size_t bytes_;
  std::vector<int> readers_;
  std::string name_;  ///< Of this allocation, and of no other anywhere.
  std::vector<std::string> leases_;
  Allocation own_;
  std::map<int, Opened> peers_;
};

}  // namespace reshard::cuda
