#include "backends/checkpoints/compare/stored_index.h"

#include <algorithm>

namespace reshard {

StoredIndex::StoredIndex(const checkpoints::Checkpoint& checkpoint)
    : checkpoint_(checkpoint), tensors_(checkpoint.layout), types_(stored_types(checkpoint.layout)) {
  for (const Tensor& tensor : checkpoint.layout.tensors()) numbers_.emplace(tensor.name, numbers_.size());
  for (int rank = 0; rank < checkpoint.layout.ranks(); ++rank) {
    std::vector<int>& rows = rows_.emplace_back();
    for (const LocalBuffer& buffer : local_buffers(checkpoint.layout, rank)) rows.push_back(buffer.index);
  }
}

std::optional<int> StoredIndex::find(std::string_view name) const {
  const auto entry = numbers_.find(name);
  return entry == numbers_.end() ? std::nullopt : std::optional(entry->second);
}

StoredTensor StoredIndex::at(int tensor) const {
  StoredTensor stored{types_[tensor], shape(tensor), {}};
  for (const TensorIndex::Region& region : tensors_.regions_of(tensor)) {
    std::vector<StoredSlice>& replicas = stored.regions.emplace_back();
    for (const auto& [rank, use, slice] : region.replicas) {
      const auto position = std::ranges::lower_bound(rows_[rank], tensors_.rows_of(tensor)[use]) - rows_[rank].begin();
      replicas.push_back({rank, slice, &checkpoint_.places[rank][position]});
    }
  }
  return stored;
}

}  // namespace reshard
