#pragma once

#include <cstdint>

#include "backends/devices/cuda/kernels/host_device.h"
#include "backends/devices/cuda/kernels/table.h"

namespace reshard::cuda {

/// A new value for the two bytes at an even address.
class Change {
 public:
  static constexpr Address kAddresses = Address{1} << 49;

  constexpr Change(Address address, std::uint16_t value) : bits_(address << 15 | value) {}

  [[nodiscard]] constexpr Address address() const { return bits_ >> 16 << 1; }
  [[nodiscard]] constexpr std::uint16_t value() const { return static_cast<std::uint16_t>(bits_); }
  /// A term of the sum that shows whether changes have overwritten what they were meant to.
  [[nodiscard]] constexpr std::uint64_t mark_of(std::uint16_t old) const { return digest::mix(bits_ ^ old); }

 private:
  std::uint64_t bits_;
};

/// The argument of the kernel that makes changes.
struct Scatter {
  static constexpr std::uint32_t kPerBlock = 16 * kThreads;

  Address changes = 0;
  std::uint64_t count = 0;
  Address marks = 0;  ///< Their sum is added to this.

  [[nodiscard]] constexpr std::uint32_t blocks() const {
    return static_cast<std::uint32_t>((count + kPerBlock - 1) / kPerBlock);
  }
};

template <class Machine>
RESHARD_HOST_DEVICE void run_scatter(Machine& machine, const Scatter& scatter, std::uint32_t block) {
  machine.each_thread([&](std::uint32_t thread) {
    const std::uint64_t first = std::uint64_t{block} * Scatter::kPerBlock;
    std::uint64_t marks = 0;
    for (std::uint64_t at = first + thread; at < scatter.count && at < first + Scatter::kPerBlock; at += kThreads) {
      const Change change = machine.template at<Change>(scatter.changes + at * sizeof(Change));
      auto& unit = machine.template at<std::uint16_t>(change.address());
      marks += change.mark_of(unit);
      unit = change.value();
    }
    machine.add(scatter.marks, marks);
  });
}

}  // namespace reshard::cuda
