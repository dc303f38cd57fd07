#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backends/devices/cuda/gpu.h"
#include "backends/devices/cuda/kernels/table.h"

namespace reshard::cuda {

/// An array on the GPU, and its copy in pinned memory.
class PinnedPair {
 public:
  PinnedPair() = default;
  PinnedPair(const Gpu& gpu, std::size_t bytes) : host_(gpu.allocate_pinned(bytes)), device_(gpu.allocate(bytes)) {}

  [[nodiscard]] Memory host() const { return host_.bytes; }
  [[nodiscard]] Memory device() const { return device_.bytes; }

 private:
  Allocation host_;
  Allocation device_;
};

/// Throws InputError, with the buffer's `name`, if `address` is on another GPU or is not mapped at all.
[[nodiscard]] Region usable_region_of(const Gpu& gpu, const std::byte* address,
                                      const std::function<std::string()>& name);

/// Which of the numbered buffers the kernel can reach, and where.
class AddressTable {
 public:
  AddressTable(const Gpu& gpu, std::size_t buffers);

  /// Asks CUDA where each buffer is. If any has moved, it starts uploading their addresses on `stream`, and returns
  /// true. Throws InputError for a buffer that is on another GPU, or is not mapped at all.
  [[nodiscard]] bool bind(const Binding& binding, Stream stream);

  /// Whether `end` is in pageable memory, or is read on demand by the CPU.
  [[nodiscard]] bool misses(const Copy::End& end) const { return end.buffer >= 0 && missed_[end.buffer]; }
  [[nodiscard]] bool covers(std::span<const Copy> copies) const;

  /// Runs the table of `copies`: one kernel for those whose sources are made by formulas, and one for the rest.
  void launch(std::span<const Copy> copies, const Launch& launch, Stream stream) const;

  [[nodiscard]] Memory addresses() const { return addresses_.device(); }

 private:
  /// Its region, if the kernel reaches all of it.
  [[nodiscard]] std::optional<Region> look_up(const Binding& binding, std::size_t number) const;

  const Gpu& gpu_;
  PinnedPair addresses_;
  std::vector<bool> missed_;
  bool misses_any_ = false;
  bool makes_any_ = false;
  bool is_uploaded_ = false;
};

}  // namespace reshard::cuda
