#include "resharder/plan/digest_plan.h"

#include <algorithm>

#include "interface/layout/geometry.h"

namespace reshard {

int DigestPlanBuilder::enter(std::vector<DigestEntry>& form, DigestEntry::Kind kind, const Slice& slice,
                             const std::vector<int>& ranks, std::int64_t elements) {
  const auto [rank_set, is_new] = rank_sets_.try_emplace(ranks, static_cast<int>(rank_sets_.size()));
  if (is_new) digest_plan_.rank_sets.push_back(ranks);
  // The routes into a slice come one after another.
  auto entry = std::find_if(form.rbegin(), form.rend(), [&, wanted = rank_set->second](const DigestEntry& one) {
    return one.slice != &slice || (one.kind == kind && one.rank_set == wanted);
  });
  if (entry == form.rend() || entry->slice != &slice) {
    form.push_back({.slice = &slice, .rank_set = rank_set->second, .kind = kind});
    entry = form.rbegin();
  }
  entry->elements += elements;
  return static_cast<int>(form.rend() - entry - 1);
}

std::int32_t DigestPlanBuilder::open(const std::vector<DigestEntry>& form, int row, int tensor) {
  const auto first = static_cast<std::int32_t>(digest_plan_.entries.size());
  const Counted& counted = counted_of(tensor);
  const std::span<const int> rows = target_.rows_of(tensor);
  for (DigestEntry entry : form) {
    entry.row = row;
    for (int use = 0; entry.kind != DigestEntry::Kind::sent && use < std::ssize(rows); ++use) {
      entry.counts |=
          rows[use] == row && counted.contains({entry.slice, digest_plan_.rank_sets[entry.rank_set][0], use});
    }
    digest_plan_.entries.push_back(entry);
  }
  return first;
}

/// Takes the largest boxes first, so that a whole tensor wins over the shards of it that another buffer holds.
const DigestPlanBuilder::Counted& DigestPlanBuilder::counted_of(int tensor) {
  const auto [entry, is_new] = counted_.try_emplace(target_.form_of(tensor));
  if (!is_new) return entry->second;

  std::vector<const TensorIndex::Region*> regions;
  std::int64_t held = 0;
  for (const TensorIndex::Region& region : target_.regions_of(tensor)) {
    regions.push_back(&region);
    held += element_count(region.box);
  }
  std::ranges::stable_sort(regions, std::greater(), [](const auto* region) { return element_count(region->box); });
  std::int64_t uncounted = element_count(target_.tables().tensors[tensor].shape);
  const bool overlapping = held > uncounted;
  std::vector<Box> chosen;
  for (const TensorIndex::Region* region : regions) {
    if (overlapping) {
      if (std::ranges::any_of(chosen, [&](const Box& box) { return intersect(box, region->box).has_value(); }))
        continue;
      chosen.push_back(region->box);
    }
    const TensorIndex::Replica& replica = region->replicas.front();
    entry->second.emplace(replica.slice, replica.rank, replica.use);
    uncounted -= element_count(region->box);
  }
  if (uncounted != 0) digest_plan_.add_up_to_model = false;
  return entry->second;
}

}  // namespace reshard
