#include "resharder/catalog.h"

#include <algorithm>
#include <map>

namespace reshard {

Catalog::Catalog(Layout layout) : layout_(std::move(layout)), rows_(tables().tensors.size()) {
  for (const Cut& cut : tables().cuts) {
    auto& by_member = parts_.emplace_back(cut.members.size());
    for (const Share& share : cut.shares) {
      for (const Part& part : share.parts) by_member[part.member].push_back({&share, &part});
    }
  }

  std::vector<std::vector<Membership>> memberships(rows_.size());
  for (int index = 0; index < std::ssize(tables().buffers); ++index) {
    const BufferRow& row = tables().buffers[index];
    for (int member = 0; member < std::ssize(row.tensors); ++member) {
      rows_[row.tensors[member]].push_back(index);
      memberships[row.tensors[member]].emplace_back(row.cut, member);
    }
  }

  std::map<std::vector<Membership>, int> numbers;
  for (const std::vector<Membership>& key : memberships) {
    const auto [form, is_new] = numbers.try_emplace(key, static_cast<int>(forms_.size()));
    if (is_new) forms_.push_back(regions_of(key));
    form_of_.push_back(form->second);
  }
}

Catalog::Finding Catalog::find(int rank, int row, const Part& part) const {
  const int tensor = tables().buffers[row].tensors[part.member];
  const std::span<const Region> regions = regions_of(tensor);
  const auto region = std::ranges::lower_bound(regions, part.box, {}, &Region::box);
  const auto replica = std::ranges::find_if(region->replicas, [&](const Replica& one) {
    return one.rank == rank && one.part == &part && rows_of(tensor)[one.use] == row;
  });
  return {tensor, static_cast<int>(region - regions.begin()),
          static_cast<std::size_t>(replica - region->replicas.begin())};
}

std::vector<Catalog::Region> Catalog::regions_of(std::span<const Membership> memberships) const {
  std::map<Box, std::vector<Replica>> by_box;
  for (int use = 0; use < std::ssize(memberships); ++use) {
    for (const auto& [share, part] : parts_of(memberships[use].first, memberships[use].second)) {
      std::vector<Replica>& replicas = by_box[part->box];
      for (const int rank : share->ranks) replicas.push_back({rank, use, part});
    }
  }
  std::vector<Region> regions;
  regions.reserve(by_box.size());
  for (auto& [box, replicas] : by_box) regions.push_back({box, std::move(replicas)});
  return regions;
}

}  // namespace reshard
