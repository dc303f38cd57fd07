#include "resharder/grouping.h"

#include <algorithm>

#include "interface/geometry.h"

namespace reshard {

Steps make_steps(const Planner& planner, std::int64_t group_bytes) {
  const LayoutTables& target = planner.target().tables();
  std::vector<std::int64_t> largest_share;
  for (const Cut& cut : target.cuts) {
    std::int64_t& largest = largest_share.emplace_back();
    for (const Share& share : cut.shares) largest = std::max(largest, element_count(share.shape));
  }

  struct Bundle {
    std::vector<int> rows;
    std::int64_t bytes = 0;
  };
  Steps steps(1);
  std::vector<Bundle> bundles;
  for (int index = 0; index < std::ssize(target.buffers); ++index) {
    const BufferRow& row = target.buffers[index];
    if (row.label.delivery == Delivery::shards) {
      if (planner.covers(row)) steps.front().push_back(index);
      continue;
    }
    if (bundles.empty() || !row.label.with_previous) bundles.emplace_back();
    if (!planner.covers(row)) continue;
    bundles.back().rows.push_back(index);
    bundles.back().bytes += round_up(largest_share[row.cut] * size_of(row.label.dtype), kAlignment);
  }

  std::int64_t filled = 0;
  for (const auto& [rows, bytes] : bundles) {
    if (rows.empty()) continue;
    if (steps.size() == 1 || filled + bytes > group_bytes) {
      steps.emplace_back();
      filled = 0;
    }
    steps.back().insert(steps.back().end(), rows.begin(), rows.end());
    filled += bytes;
  }
  return steps;
}

}  // namespace reshard
