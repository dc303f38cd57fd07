#pragma once

#include <optional>
#include <span>
#include <vector>

#include "api/staging/sparse_delta.h"
#include "resharder/plan/proof.h"
#include "resharder/update/overlap_check.h"

namespace reshard {

/// A ShardSwap says what a swap writes in place on one rank: the changes that were found while the engine served, or
/// else a table of ranges. The staged sinks of C++ and of Python both go by it. Each copies those ranges itself,
/// since PyTorch can also reach GPUs that this build cannot.
///
/// Each list of memory has an entry for every buffer of the rank.
class ShardSwap {
 public:
  /// Elements of a buffer, which are at the same place in its staged copy.
  struct Range {
    std::size_t buffer = 0;
    Interval elements;
  };

  /// For updates of `only` those tensors. A wrong rank is left for Connection, which refuses it on every process.
  ShardSwap(Layout layout, int rank, const Subset& only);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::span<const LocalBuffer> buffers() const { return buffers_; }
  [[nodiscard]] std::span<const Range> ranges() const { return ranges_; }
  /// Whether updates leave some tensors out.
  [[nodiscard]] bool is_subset() const { return is_subset_; }

  /// Makes room to compare `staged`, which must outlive this, with an engine on `gpu`. It does nothing for a subset.
  void use_deltas(std::span<const ConstMemory> staged, std::optional<int> gpu);
  [[nodiscard]] bool uses_deltas() const { return delta_.has_value(); }

  /// While the engine serves: finds the changes to its `weights`. With no weights, it forgets those found before.
  void compare(std::span<const ConstMemory> weights);

  /// Throws InputError unless the memory that the engine lends has the right sizes, and buffers do not overlap.
  void check(std::span<const Memory> live);

  /// Writes the changes. Returns false, perhaps after some writes, if the ranges must be copied instead.
  [[nodiscard]] bool write_changes(std::span<const Memory> live, Stream stream) {
    return delta_ && delta_->apply(live, stream);
  }

 private:
  Layout layout_;
  std::vector<LocalBuffer> buffers_;
  std::vector<Range> ranges_;
  bool is_subset_ = false;
  OverlapCheck overlap_check_;
  std::optional<SparseDelta> delta_;
};

}  // namespace reshard
