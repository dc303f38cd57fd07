#pragma once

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

  /// Equal slots, side by side, for one use.
  struct Stretch {
    std::size_t earlier_slot_bytes = 0;  ///< Of all the stretches before it.
    std::size_t slot_bytes = 0;
  };

  /// `readers` are the processes that may open it. The rest reserves the first stretch, which is for outgoing buckets.
  Ring(const Gpu& gpu, int process, std::vector<int> readers, std::size_t slot_bytes, std::size_t buckets);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { release(Clock::now()); }

  /// Adds a stretch, before allocate(). There are never more slots than some stretch has `buckets` for.
  Stretch reserve(std::size_t slot_bytes, std::size_t buckets = 1);
  /// Returns the handle with which readers open it. Throws InputError unless one slot of each stretch fits.
  [[nodiscard]] std::string allocate(std::size_t most_bytes);
  /// Takes each process's handle, and opens the rings again that were open before release().
  void use_handles(std::vector<std::string> handles);
  /// Throws SystemError where CUDA IPC is denied, or the GPUs cannot reach each other.
  void open(int peer);
  /// Closes the peers' rings, and frees this one once they have closed it: by `deadline`, or else in the background.
  void release(Deadline deadline) noexcept;

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] int slots() const { return static_cast<int>(slots_); }
  [[nodiscard]] const Allocation& own() const { return own_; }
  [[nodiscard]] const Stretch& outgoing() const { return outgoing_; }
  [[nodiscard]] Memory outgoing_slots() const { return own_.bytes.first(slots_ * outgoing_.slot_bytes); }
  [[nodiscard]] Memory slot(const Stretch& stretch, int slot) const {
    return own_.bytes.subspan(slots_ * stretch.earlier_slot_bytes + slot * stretch.slot_bytes, stretch.slot_bytes);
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
  std::vector<int> readers_;
  std::size_t all_slot_bytes_ = 0;  ///< Of one slot in each stretch.
  std::size_t slots_ = 1;
  Stretch outgoing_;
  std::string name_;  ///< Of this allocation, and of no other anywhere.
  std::vector<std::string> leases_;
  Allocation own_;
  std::vector<std::string> handles_;
  std::map<int, Opened> peers_;  ///< After release(), those to be opened again.
};

}  // namespace reshard::cuda
