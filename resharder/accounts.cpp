#include "resharder/accounts.h"

#include <algorithm>

#include "interface/geometry.h"

namespace reshard {

int Bookkeeper::enter(std::vector<Account>& form, Account::Kind kind, const Part& part, const std::vector<int>& ranks,
                      std::int64_t elements) {
  const auto [audience, is_new] = audiences_.try_emplace(ranks, static_cast<int>(audiences_.size()));
  if (is_new) books_.audiences.push_back(ranks);
  // The routes into a part come one after another.
  auto account = std::find_if(form.rbegin(), form.rend(), [&, wanted = audience->second](const Account& one) {
    return one.part != &part || (one.kind == kind && one.audience == wanted);
  });
  if (account == form.rend() || account->part != &part) {
    form.push_back({.part = &part, .audience = audience->second, .kind = kind});
    account = form.rbegin();
  }
  account->elements += elements;
  return static_cast<int>(form.rend() - account - 1);
}

std::int32_t Bookkeeper::open(const std::vector<Account>& form, int row, int tensor) {
  const auto first = static_cast<std::int32_t>(books_.accounts.size());
  const Counted& counted = counted_of(tensor);
  const std::span<const int> rows = target_.rows_of(tensor);
  for (Account account : form) {
    account.row = row;
    for (int use = 0; account.kind != Account::Kind::sent && use < std::ssize(rows); ++use) {
      account.counts |=
          rows[use] == row && counted.contains({account.part, books_.audiences[account.audience][0], use});
    }
    books_.accounts.push_back(account);
  }
  return first;
}

/// Takes the largest boxes first, so that a whole tensor wins over the shards of it that another buffer holds.
const Bookkeeper::Counted& Bookkeeper::counted_of(int tensor) {
  const auto [entry, is_new] = counted_.try_emplace(target_.form_of(tensor));
  if (!is_new) return entry->second;

  std::vector<const Catalog::Region*> regions;
  std::int64_t held = 0;
  for (const Catalog::Region& region : target_.regions_of(tensor)) {
    regions.push_back(&region);
    held += element_count(region.box);
  }
  std::ranges::stable_sort(regions, std::greater(), [](const auto* region) { return element_count(region->box); });
  std::int64_t uncounted = element_count(target_.tables().tensors[tensor].shape);
  const bool overlapping = held > uncounted;
  std::vector<Box> chosen;
  for (const Catalog::Region* region : regions) {
    if (overlapping) {
      if (std::ranges::any_of(chosen, [&](const Box& box) { return intersect(box, region->box).has_value(); }))
        continue;
      chosen.push_back(region->box);
    }
    const Catalog::Replica& replica = region->replicas.front();
    entry->second.emplace(replica.part, replica.rank, replica.use);
    uncounted -= element_count(region->box);
  }
  if (uncounted != 0) books_.add_up_to_model = false;
  return entry->second;
}

}  // namespace reshard
