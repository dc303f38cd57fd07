#include "resharder/plan/grouping.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "interface/layout/geometry.h"

namespace reshard {
namespace {

/// The grouped rows before which a group may end, in order. Ranks need not hold the same rows, so "the buffer before
/// this one" may lie several rows back, and then all rows since go with it.
std::vector<int> bundle_starts(const LayoutTables& target) {
  std::vector<int> starts;
  std::vector<std::optional<int>> last_held(target.ranks);
  for (int index = 0; index < std::ssize(target.buffers); ++index) {
    const BufferRow& row = target.buffers[index];
    if (row.label.delivery == Delivery::shards) continue;
    starts.push_back(index);
    for (const Shard& shard : target.shardings[row.sharding].shards) {
      for (const int rank : shard.ranks) {
        const std::optional<int> previous = std::exchange(last_held[rank], index);
        while (row.label.with_previous && previous && starts.back() > *previous) starts.pop_back();
      }
    }
  }
  return starts;
}

}  // namespace

Steps make_steps(const Planner& planner, std::int64_t group_bytes) {
  const LayoutTables& target = planner.target().tables();
  std::vector<std::int64_t> largest_shard;
  for (const Sharding& sharding : target.shardings) {
    std::int64_t& largest = largest_shard.emplace_back();
    for (const Shard& shard : sharding.shards) largest = std::max(largest, element_count(shard.shape));
  }

  struct Bundle {
    std::vector<int> rows;
    std::int64_t bytes = 0;
  };
  Steps steps(1);
  std::vector<Bundle> bundles;
  const std::vector<int> starts = bundle_starts(target);
  for (int index = 0; index < std::ssize(target.buffers); ++index) {
    const BufferRow& row = target.buffers[index];
    if (row.label.delivery == Delivery::shards) {
      if (planner.covers(row)) steps.front().push_back(index);
      continue;
    }
    if (std::ranges::binary_search(starts, index)) bundles.emplace_back();
    if (!planner.covers(row)) continue;
    bundles.back().rows.push_back(index);
    bundles.back().bytes += round_up(largest_shard[row.sharding] * size_of(row.label.dtype), kAlignment);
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
