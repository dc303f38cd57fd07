// This compares the values of two stored tensors, and says where they differ.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backends/checkpoints/compare/stored_tensor.h"

namespace reshard {

/// Something of the first checkpoint, and of the second.
template <class T>
using Both = std::array<T, 2>;

/// Finite a and b agree if |a - b| <= absolute + relative * max(|a|, |b|). Otherwise both must be NaN, or the
/// same infinity. Zeros of either sign are equal.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

/// Over the elements that are finite on both sides. Where replicas disagree, the worst one counts.
struct ErrorStatistics {
  double max_absolute = 0;
  double max_relative = 0;  ///< |a - b| / max(|a|, |b|)
  double root_mean_square = 0;
};

/// The elements of one tensor that are beyond the tolerance.
struct Mismatch {
  struct Side {
    std::set<int> ranks = {};  ///< All that hold such an element.
    double value = 0;          ///< The example's, and where it was read.
    int rank = 0;
    std::filesystem::path file;
  };

  std::int64_t elements = 0;
  Box bounds;
  Index example;
  Both<Side> sides;
};

struct TensorVerdict {
  enum class Status { same, close, different, misshapen, missing };

  struct Form {
    DType dtype = DType::f32;
    Shape shape;
  };

  std::string name;
  Status status = Status::same;
  Both<std::optional<Form>> forms = {};
  ErrorStatistics errors = {};
  bool rounded = false;  ///< The values differ, but one side is exactly the other rounded to its type.
  std::optional<Mismatch> mismatch = {};

  [[nodiscard]] bool agrees() const { return status == Status::same || status == Status::close; }
};

/// Compares each replica of either side with the other side's first, a box at a time, and completes `verdict`.
/// The tensors must have the same shape.
void compare_tensors(const Both<StoredTensor>& tensors, const Tolerance& tolerance, TensorVerdict& verdict);

}  // namespace reshard
