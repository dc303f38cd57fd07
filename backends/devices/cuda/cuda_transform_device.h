#pragma once

#include "backends/devices/cuda/gpu.h"
#include "interface/transform_device.h"

namespace reshard::cuda {

/// Its workspace is pinned, and has a copy in the GPU's memory if that takes at most `most_bytes`. If not, kernels read
/// the pinned one, which is slower.
class CudaTransformDevice final : public TransformDevice {
 public:
  CudaTransformDevice(const Gpu& gpu, std::int64_t most_bytes) : gpu_(gpu), most_bytes_(most_bytes) {}

  [[nodiscard]] Memory open(std::int64_t bytes) override;
  [[nodiscard]] const std::byte* device_copy() const override {
    return (device_copy_.bytes.empty() ? host_ : device_copy_).bytes.data();
  }
  void publish(Interval bytes) override;
  [[nodiscard]] bool holds(ConstMemory memory, const std::string& name) const override;
  void find_maxima(const PlacedFormula* formulas, std::int64_t blocks) override;
  [[nodiscard]] Footprint footprint() const override {
    return {std::ssize(host_.bytes), std::ssize(device_copy_.bytes)};
  }

 private:
  void finish() const;

  const Gpu& gpu_;
  std::int64_t most_bytes_;
  OwnedStream stream_;
  Event done_;
  Allocation host_;
  Allocation device_copy_;
};

}  // namespace reshard::cuda
