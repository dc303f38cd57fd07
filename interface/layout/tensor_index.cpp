#include "interface/layout/tensor_index.h"

#include <algorithm>
#include <map>

#include "interface/layout/interleave.h"

namespace reshard {

TensorIndex::TensorIndex(const Layout& layout)
    : layout_(with_uniform_interleaves(layout)), rows_(tables().tensors.size()) {
  for (const Sharding& sharding : tables().shardings) {
    auto& by_member = slices_.emplace_back(sharding.members.size());
    for (const Shard& shard : sharding.shards) {
      for (const Slice& slice : shard.slices) by_member[slice.member].push_back({&shard, &slice});
    }
  }

  std::vector<std::vector<Membership>> memberships(rows_.size());
  for (int index = 0; index < std::ssize(tables().buffers); ++index) {
    const BufferRow& row = tables().buffers[index];
    for (int member = 0; member < std::ssize(row.tensors); ++member) {
      rows_[row.tensors[member]].push_back(index);
      memberships[row.tensors[member]].emplace_back(row.sharding, member);
    }
  }

  std::map<std::vector<Membership>, int> numbers;
  for (const std::vector<Membership>& key : memberships) {
    const auto [form, is_new] = numbers.try_emplace(key, static_cast<int>(forms_.size()));
    if (is_new) forms_.push_back(regions_of(key));
    form_of_.push_back(form->second);
  }
}

Shape TensorIndex::split_shape_of(int tensor) const {
  return split_shape(tables().tensors[tensor].shape, tables().interleave_of(tensor));
}

TensorIndex::Finding TensorIndex::find(int rank, int row, const Slice& slice) const {
  const int tensor = tables().buffers[row].tensors[slice.member];
  const std::span<const Region> regions = regions_of(tensor);
  const auto region = std::ranges::lower_bound(regions, slice.box, {}, &Region::box);
  const auto replica = std::ranges::find_if(region->replicas, [&](const Replica& one) {
    return one.rank == rank && one.slice == &slice && rows_of(tensor)[one.use] == row;
  });
  return {tensor, static_cast<int>(region - regions.begin()),
          static_cast<std::size_t>(replica - region->replicas.begin())};
}

std::vector<TensorIndex::Region> TensorIndex::regions_of(std::span<const Membership> memberships) const {
  std::map<Box, std::vector<Replica>> by_box;
  for (int use = 0; use < std::ssize(memberships); ++use) {
    for (const auto& [shard, slice] : slices_of(memberships[use].first, memberships[use].second)) {
      std::vector<Replica>& replicas = by_box[slice->box];
      for (const int rank : shard->ranks) replicas.push_back({rank, use, slice});
    }
  }
  std::vector<Region> regions;
  regions.reserve(by_box.size());
  for (auto& [box, replicas] : by_box) regions.push_back({box, std::move(replicas)});
  return regions;
}

}  // namespace reshard
