#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backends/devices/cuda/formula_table.h"
#include "backends/devices/cuda/gpu.h"
#include "backends/devices/cuda/kernels/table.h"

namespace reshard::cuda {

/// An array on the GPU, and its copy in pinned memory.
struct PinnedPair {
  PinnedPair(const Gpu& gpu, std::size_t bytes) : host(gpu.allocate_pinned(bytes)), device(gpu.allocate(bytes)) {}

  Allocation host;
  Allocation device;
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
  /// A computed buffer is left to the CPU unless its input is on the GPU. It tells `formulas` which.
  [[nodiscard]] bool bind(const Binding& binding, FormulaTable* formulas, Stream stream);

  /// Whether `end` is in pageable memory, or is produced on demand by the CPU.
  [[nodiscard]] bool misses(const Copy::End& end) const { return end.buffer >= 0 && missed_[end.buffer]; }
  [[nodiscard]] bool covers(std::span<const Copy> copies) const;
  /// Whether the GPU works out the buffer with this number, and whether it does any.
  [[nodiscard]] bool computes(std::size_t number) const { return is_made(host_addresses()[number]); }
  [[nodiscard]] bool computes_any() const { return computes_any_; }

  /// Runs the table of `copies`: one kernel for those whose sources are made by formulas, and one for the rest.
  void launch(std::span<const Copy> copies, const Launch& launch, Stream stream) const;

  [[nodiscard]] Memory addresses() const { return addresses_.device.bytes; }

 private:
  [[nodiscard]] Address* host_addresses() const { return reinterpret_cast<Address*>(addresses_.host.bytes.data()); }
  /// Its region if the kernel reaches all of it, and else an unknown one that is empty.
  [[nodiscard]] Region look_up(const Binding& binding, std::size_t number) const;

  const Gpu& gpu_;
  PinnedPair addresses_;
  std::vector<bool> missed_;
  std::vector<bool> is_on_gpu_;
  bool misses_any_ = false;
  bool computes_any_ = false;
  bool is_uploaded_ = false;
};

}  // namespace reshard::cuda
