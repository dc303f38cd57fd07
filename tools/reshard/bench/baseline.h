#pragma once

#include <cstdint>
#include <vector>

#include <reshard/dtype.h>

#include "backends/devices/cuda/gpu.h"
#include "interface/support/posix.h"

namespace reshard::cli {

/// A Baseline is the least that an update could cost, which --floor reports: a plain copy or cast from one unbroken
/// block to another.
class Baseline {
 public:
  enum class Method { memcpy, cached_stores, streaming_stores, prefetching_and_streaming };

  /// Copies to `bytes` bytes of type `to`, on `threads` threads.
  Baseline(std::int64_t bytes, DType from, DType to, int threads);

  /// Those that apply. The floor is the fastest of them.
  [[nodiscard]] std::vector<Method> methods() const;
  void run(Method method) const;

 private:
  void copy(Method method, std::int64_t begin, std::int64_t end) const;

  std::int64_t elements_;
  DType from_;
  DType to_;
  int threads_;
  Mapping source_;
  Mapping target_;
};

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
