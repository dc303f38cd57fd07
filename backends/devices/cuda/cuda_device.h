#pragma once

#include <array>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "backends/devices/cuda/host_bounce.h"

namespace reshard::cuda {

/// Runs each batch as one launch, from a table that is uploaded once. Buckets must be within the kernel's reach.
class CudaDevice final : public Device {
 public:
  /// What an update will ask of it. Other tables and more partial digests work too, but slower.
  struct Workload {
    std::vector<std::span<const Copy>> tables = {};
    std::size_t buffers = 0;
    std::size_t partials = 0;
    std::int64_t most_formula_bytes = 0;  ///< Of the GPU's memory, for a FormulaTable.
  };

  /// `cpu` serves the buffers that are in pageable memory, or are read from files, and those computed from them.
  CudaDevice(const Gpu& gpu, const Workload& workload, std::unique_ptr<Device> cpu);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  [[nodiscard]] int lanes() const override { return kStreams / 2; }
  void bind(const Binding& binding) override;
  void launch(const Batch& batch, int event) override;
  [[nodiscard]] bool finished(int event) override;
  bool help() override { return host_bounce_.advance(); }
  void drain() noexcept override;
  [[nodiscard]] std::exception_ptr take_failure() noexcept override;

  [[nodiscard]] Memory open_workspace(std::int64_t bytes, std::span<const ComputedBuffer> computed) override;
  void upload_workspace(Interval bytes) override;
  void find_maxima(std::span<const Location> buffers) override;

  [[nodiscard]] Allocation allocate(std::size_t bytes) override { return gpu_.allocate(bytes); }
  [[nodiscard]] std::optional<int> gpu() const override { return gpu_.facts().ordinal; }
  [[nodiscard]] bool is_on_gpu(const std::byte* address) const override { return gpu_.region_of(address).is_on_gpu(); }
  void follow(Stream stream) override;
  [[nodiscard]] Footprint footprint() const override;

 private:
  /// Two for buckets and two for the rest. Launches take them in turn, so that one starts while the last ends.
  static constexpr int kStreams = 4;

  [[nodiscard]] std::exception_ptr take_overflow() const noexcept;
  void wait_for_fence();
  void upload_partials(std::span<PartialDigest> partials);
  void download_partials();
  void noting_failure(const auto& action) noexcept {
    if (std::exception_ptr failure = failure_of(action); !failure_) failure_ = std::move(failure);
  }

  const Gpu& gpu_;
  std::array<OwnedStream, kStreams> streams_;
  std::array<Event, kEvents> events_;
  std::array<bool, kEvents> is_launched_{};
  Event fence_;

  Allocation image_;  ///< The digest's keys, and the tables.
  std::unordered_map<const Copy*, Launch> launches_;
  AddressTable address_table_;
  PinnedPair partials_;
  std::span<PartialDigest> open_partials_;  ///< Those that the GPU is adding to, until drain().
  Allocation overflow_;                     ///< Launch::overflow.
  std::int64_t most_formula_bytes_;
  std::optional<FormulaTable> formulas_;
  std::vector<Location> left_to_cpu_;  ///< The buffers of find_maxima(), without those that the GPU computes.
  HostBounce host_bounce_;
  std::exception_ptr failure_;
};

}  // namespace reshard::cuda
