#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backends/checkpoints/checkpoint.h"
#include "tools/offline/convert.h"

// Whether two checkpoints hold the same logical weights. It reads the files by their layouts alone, without the
// planner, the emitter or the copy kernels, so it is also a check of those.

namespace reshard {

/// Something of the first checkpoint, and of the second.
template <class T>
using Both = std::array<T, 2>;

/// One position per axis.
using Index = std::vector<std::int64_t>;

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
    std::set<int> ranks;  ///< All that hold such an element.
    double value = 0;     ///< The example's, and where it was read.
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

/// A buffer of an engine whose padding is not all zeros.
struct DirtyPadding {
  std::filesystem::path file;
  int rank = 0;
  std::string buffer;
  std::int64_t element = 0;  ///< The first such, counted row-major.
};

struct Verdict {
  Both<std::filesystem::path> folders;  ///< Those that the weights were read from.
  Both<std::string> formats;
  std::vector<TensorVerdict> tensors;  ///< In the first checkpoint's order, and then the second's.
  std::vector<DirtyPadding> padding;

  [[nodiscard]] bool agrees() const;
};

/// Compares every replica of every tensor by value, in a few MiB of memory for each thread. A head that only one
/// side stores is compared with the other's embedding, if that side ties the two.
/// `options.rename` applies to the first checkpoint only, and an excluded tensor need be in just one.
/// Throws InputError if either cannot be read, or its shards leave a gap or overlap; SystemError if a file changes.
[[nodiscard]] Verdict verify(const Both<std::filesystem::path>& folders, const checkpoints::OpenOptions& options,
                             const Tolerance& tolerance, const ProgressCallback& progress = {});

}  // namespace reshard
