#pragma once

#include <cstdint>

#include <reshard/dtype.h>

#include "backends/devices/cuda/gpu.h"

namespace reshard::cli {

/// A GpuBaseline is the least that an update could cost on a GPU: one copy by the driver, from device to device. It
/// cannot cast, so in place of a cast it copies what reads and writes as many bytes in all.
class GpuBaseline {
 public:
  /// For `bytes` bytes of type `to`.
  GpuBaseline(const cuda::Gpu& gpu, std::int64_t bytes, DType from, DType to)
      : gpu_(gpu),
        source_(gpu.allocate(bytes / size_of(to) * (size_of(from) + size_of(to)) / 2)),
        target_(gpu.allocate(source_.bytes.size())) {}

  void run() const {
    gpu_.copy(target_.bytes.data(), source_.bytes, nullptr);
    gpu_.finish(nullptr);
  }

 private:
  const cuda::Gpu& gpu_;
  Allocation source_;
  Allocation target_;
};

}  // namespace reshard::cli
