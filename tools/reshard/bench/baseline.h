#pragma once

#include <cstdint>
#include <vector>

#include <reshard/dtype.h>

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

}  // namespace reshard::cli
