#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "backends/models/model.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

// These are the checks and helpers that the trainers' and engines' layouts share.

namespace reshard {

/// Throws InputError unless `count` of `what` go evenly into `parts`, which the layout calls `key`.
inline void require_divisible(std::int64_t count, std::string_view what, std::string_view key, std::int64_t parts) {
  if (count % parts != 0) fail("{} {} do not split evenly over {}={}", count, what, key, parts);
}

/// The same for one axis of a tensor.
inline void require_divisible(const Tensor& tensor, std::size_t axis, std::string_view key, std::int64_t parts) {
  if (tensor.shape[axis] % parts == 0) return;
  fail("the {} {} of {} do not split evenly over {}={}", tensor.shape[axis], axis == 0 ? "rows" : "columns",
       tensor.name, key, parts);
}

/// The rule that Megatron and the engines share: whole query heads on each rank, and KV heads that
/// either split over the ranks or are each spread over several.
inline void require_heads_fit(const Dimensions& dimensions, std::int64_t tp) {
  require_divisible(dimensions.heads, "query heads", "tp", tp);
  if (dimensions.kv_heads % tp != 0 && tp % dimensions.kv_heads != 0) {
    fail("tp={} neither divides the {} KV heads nor is a multiple of them", tp, dimensions.kv_heads);
  }
}

/// A sharding of `members` that has no shards yet.
[[nodiscard]] inline Sharding sharding_of(std::span<const Tensor> members) {
  Sharding sharding;
  for (const Tensor& member : members) sharding.members.push_back(member.shape);
  return sharding;
}

/// Lays boxes and padding end to end in a shard.
class Packer {
 public:
  explicit Packer(Shard& shard) : shard_(shard) {}

  void append(std::size_t member, Box box) {
    const std::int64_t count = element_count(box);
    shard_.slices.push_back({static_cast<int>(member), std::move(box), size_});
    size_ += count;
  }

  /// Pads up to the size of the shard's shape.
  void pad() { shard_.padding.push_back({size_, element_count(shard_.shape)}); }

 private:
  Shard& shard_;
  std::int64_t size_ = 0;
};

}  // namespace reshard
