#pragma once

#include <functional>
#include <span>
#include <vector>

#include "resharder/plan/local_ranks.h"
#include "resharder/plan/tasks.h"

namespace reshard {

/// A DigestScan digests what ranks hold, where it lies. It goes by their layout alone, and knows nothing of any update.
class DigestScan {
 public:
  /// One piece of a rank's buffer, or all of the buffer's padding.
  struct Item {
    int rank = 0;
    int row = 0;
    const Slice* slice = nullptr;  ///< Null for padding.
  };

  /// Covers the items that are `wanted`.
  DigestScan(const LocalRanks& local, const std::function<bool(const Item&)>& wanted,
             std::int64_t task_bytes = kCpuTaskBytes);

  /// The most partial digests that a scan of `local` can have.
  [[nodiscard]] static std::size_t most_partials(const LocalRanks& local);

  /// Reads the items from `buffers`, which are numbered as in the LocalRanks. Allocates nothing.
  void run(Device& device, std::span<const Location> buffers);

  [[nodiscard]] std::span<const Item> items() const { return items_; }
  /// For padding, it is zero if all the padding is.
  [[nodiscard]] Digest digest_of(std::size_t item) const;

 private:
  std::vector<Item> items_;
  std::vector<PartialDigest> partials_;  ///< Two for each item: what is there, and what is to be taken off that.
  std::vector<Task> tasks_;
};

}  // namespace reshard
