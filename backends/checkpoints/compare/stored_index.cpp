#include "backends/checkpoints/compare/stored_index.h"

#include <algorithm>
#include <map>

#include "interface/layout/casts.h"
#include "interface/support/fail.h"

namespace reshard {

StoredIndex::StoredIndex(const checkpoints::Checkpoint& checkpoint)
    : checkpoint_(checkpoint),
      types_(stored_types(checkpoint.layout)),
      uses_(types_.size()),
      rows_(checkpoint.layout.ranks()) {
  const LayoutTables& tables = tables_of(checkpoint.layout);
  for (const Tensor& tensor : tables.tensors) numbers_.emplace(tensor.name, numbers_.size());
  for (int row = 0; row < std::ssize(tables.buffers); ++row) {
    const BufferRow& buffer = tables.buffers[row];
    for (int member = 0; member < std::ssize(buffer.tensors); ++member) {
      uses_[buffer.tensors[member]].emplace_back(row, member);
    }
    for (const Shard& shard : tables.shardings[buffer.sharding].shards) {
      for (const int rank : shard.ranks) rows_[rank].push_back(row);
    }
  }
}

std::optional<int> StoredIndex::find(std::string_view name) const {
  const auto entry = numbers_.find(name);
  return entry == numbers_.end() ? std::nullopt : std::optional(entry->second);
}

StoredTensor StoredIndex::at(int tensor) const {
  const LayoutTables& tables = tables_of(checkpoint_.layout);
  std::map<Box, std::vector<StoredSlice>> regions;
  for (const auto& [row, member] : uses_[tensor]) {
    const BufferRow& buffer = tables.buffers[row];
    if (!can_deliver(buffer.label.dtype, types_[tensor])) {
      fail("{} is stored both as {} and as {}", tables.tensors[tensor].name, to_string(types_[tensor]),
           to_string(buffer.label.dtype));
    }
    for (const Shard& shard : tables.shardings[buffer.sharding].shards) {
      for (const Slice& slice : shard.slices) {
        if (slice.member != member) continue;
        for (const int rank : shard.ranks) {
          const auto position = std::ranges::lower_bound(rows_[rank], row) - rows_[rank].begin();
          regions[slice.box].push_back({rank, buffer.label.dtype, &slice, &checkpoint_.places[rank][position]});
        }
      }
    }
  }
  StoredTensor stored{types_[tensor], shape(tensor), {}};
  for (auto& [box, replicas] : regions) stored.regions.push_back(std::move(replicas));
  return stored;
}

}  // namespace reshard
