#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/devices/cuda/gpu.h"

namespace reshard {

/// A SparseDelta lists where staged buffers differ from an engine's, so that a swap writes little else.
/// A buffer with many changes, or that cannot be compared, is copied whole.
class SparseDelta {
 public:
  /// `staged` is host memory that outlives this. The engine's is on `gpu`, or else on the host.
  SparseDelta(std::vector<ConstMemory> staged, std::optional<int> gpu);

  /// `live` has the engine's memory for each staged buffer, or an empty entry. With another count, nothing is found.
  void find(std::span<const ConstMemory> live);

  /// Makes `live` equal to what is staged, once for each find(). Returns false, perhaps after some writes, if all must
  /// be copied instead: as when most has changed, or the engine's memory is no longer what was compared.
  [[nodiscard]] bool apply(std::span<const Memory> live, Stream stream);

 private:
  /// Returns false, and adds nothing, if the buffer is better copied whole.
  [[nodiscard]] bool add_changes(ConstMemory staged, ConstMemory live);
  [[nodiscard]] bool can_compare(ConstMemory staged, ConstMemory live) const;
  /// What the host can read of at most kStepBytes, until the next call.
  [[nodiscard]] ConstMemory fetch(ConstMemory live) const;
  /// These return a checksum of the values that they have overwritten.
  [[nodiscard]] std::uint64_t scatter_on_host() const;
  [[nodiscard]] std::uint64_t scatter_on_gpu(Stream stream) const;

  std::vector<ConstMemory> staged_;
  const cuda::Gpu* gpu_;
  Allocation room_;
  Allocation received_;  ///< For what is fetched from the GPU.
  Allocation checksum_on_gpu_;
  cuda::OwnedStream stream_;
  std::vector<std::uint32_t> units_;

  bool is_found_ = false;
  std::vector<const std::byte*> compared_;  ///< Where each buffer was, or null if it goes whole.
  std::span<cuda::Change> changes_;
  std::uint64_t checksum_ = 0;
};

}  // namespace reshard
