#include "api/staging/shard_swap.h"

#include <algorithm>
#include <unordered_set>

#include "interface/layout/geometry.h"
#include "interface/memory_checks.h"

namespace reshard {

ShardSwap::ShardSwap(Layout layout, int rank, const Subset& only) : layout_(std::move(layout)) {
  if (rank >= 0 && rank < layout_.ranks()) buffers_ = local_buffers(layout_, rank);
  std::unordered_set<std::string_view> names;
  if (only) names.insert(only->begin(), only->end());
  const auto is_covered = [&](int tensor) { return !only || names.contains(layout_.tensors()[tensor].name); };
  for (int tensor = 0; tensor < std::ssize(layout_.tensors()); ++tensor) {
    is_subset_ |= !is_covered(tensor) && element_count(layout_.tensors()[tensor].shape) > 0;
  }

  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const auto& [number, row, shard] = buffers_[index];
    overlap_check_.add("the engine", layout_, buffers_[index], true);
    if (row->label.delivery != Delivery::shards || buffers_[index].bytes() == 0) continue;
    if (std::ranges::all_of(row->tensors, is_covered)) {
      ranges_.push_back({index, {0, element_count(shard->shape)}});
    } else if (std::ranges::any_of(row->tensors, is_covered)) {
      std::vector<Interval> runs = shard->padding;
      for (const Slice& slice : shard->slices) {
        if (is_covered(row->tensors[slice.member])) append_runs(slice, runs);
      }
      for (const Interval& run : runs) ranges_.push_back({index, run});
    }
  }
}

void ShardSwap::use_deltas(std::span<const ConstMemory> staged, std::optional<int> gpu) {
  if (!is_subset_ && !ranges_.empty()) delta_.emplace(std::vector(staged.begin(), staged.end()), gpu);
}

void ShardSwap::compare(std::span<const ConstMemory> weights) {
  if (delta_) delta_->find(weights);
}

void ShardSwap::check(std::span<const Memory> live) {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    if (buffers_[index].row->label.delivery != Delivery::shards) continue;
    check_count(live.size(), buffers_.size());
    check_memory(live[index], buffers_[index].bytes(), buffers_[index].row->label.name);
    overlap_check_.place(index, live[index].data());
  }
  overlap_check_.run();
}

}  // namespace reshard
