#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace reshard::fsdp {

/// A device mesh. Ranks are `arange(ranks).reshape(replicate, shard, tp)`.
struct Mesh {
  int replicate = 1;
  int shard = 1;
  int tp = 1;

  [[nodiscard]] std::int64_t ranks() const { return std::int64_t{replicate} * shard * tp; }

  /// The ranks that hold the same shards.
  [[nodiscard]] std::vector<int> replicas(int shard_index, int tp_index) const {
    std::vector<int> found(replicate);
    for (int replica = 0; replica < replicate; ++replica)
      found[replica] = (replica * shard + shard_index) * tp + tp_index;
    return found;
  }

  [[nodiscard]] std::vector<int> everyone() const {
    std::vector<int> all(ranks());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
};

}  // namespace reshard::fsdp
