#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "backends/checkpoints/checkpoint.h"
#include "backends/checkpoints/compare/comparison.h"
#include "tools/offline/convert.h"

// This finds out whether two checkpoints hold the same logical weights. It reads the files by their layouts alone,
// without the planner, the emitter or the copy kernels, so it is also a check of those.

namespace reshard {

/// A buffer of an engine whose padding is not all zeros.
struct NonzeroPadding {
  std::filesystem::path file;
  int rank = 0;
  std::string buffer;
  std::int64_t element = 0;  ///< The first such, counted row-major.
};

struct Verdict {
  Both<std::filesystem::path> folders;  ///< Those that the weights were read from.
  Both<std::string> formats;
  std::vector<TensorVerdict> tensors;  ///< In the first checkpoint's order, and then the second's.
  std::vector<NonzeroPadding> padding;

  [[nodiscard]] bool agrees() const;
};

/// Compares every replica of every tensor by value, in a few MiB of memory for each thread. A head that only one
/// side stores is compared with the other's embedding, if that side ties the two.
/// `options.rename` applies to the first checkpoint only, and an excluded tensor need be in just one.
/// Throws InputError if either cannot be read, or its shards leave a gap or overlap; SystemError if a file changes.
[[nodiscard]] Verdict verify(const Both<std::filesystem::path>& folders, const checkpoints::OpenOptions& options,
                             const Tolerance& tolerance, const ProgressCallback& progress);

}  // namespace reshard
