#pragma once

#include <memory>

#include "backends/checkpoints/compare/stored_index.h"
#include "backends/checkpoints/compare/verdict.h"

namespace reshard {

/// A Comparer compares the values of tensors a box at a time. It keeps its memory from one tensor to the next.
class Comparer {
 public:
  explicit Comparer(const Tolerance& tolerance);
  Comparer(const Comparer&) = delete;
  Comparer& operator=(const Comparer&) = delete;
  ~Comparer();

  /// Holds each replica of either side against the other side's first, and completes `verdict`.
  /// The tensors must have the same shape.
  void compare(const Both<StoredTensor>& tensors, TensorVerdict& verdict);

 private:
  class Work;

  std::unique_ptr<Work> work_;
};

}  // namespace reshard
