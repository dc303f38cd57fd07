#include "resharder/replica_check.h"

#include <algorithm>
#include <map>
#include <set>

#include "interface/digest.h"
#include "interface/fail.h"
#include "interface/geometry.h"
#include "resharder/ledger.h"

namespace reshard {
namespace {

struct Sighting {
  int region = 0;
  int rank = 0;
  int row = 0;
  Digest digest;
};

/// The weights of a region's replicas add up to zero: the first has the others', negated.
Digest weight_of_replica(std::size_t replica, std::size_t replicas) {
  if (replica > 0) return digest::multiplier(0, static_cast<std::int64_t>(replica));
  Digest weight;
  for (std::size_t other = 1; other < replicas; ++other) weight -= weight_of_replica(other, replicas);
  return weight;
}

}  // namespace

ReplicaCheck::ReplicaCheck(const Catalog& source, const LocalRanks& local, const Subset& subset)
    : tables_(source.tables()),
      survey_(local, [&, only = subset ? std::set(subset->begin(), subset->end())
                                       : std::set<std::string>()](const Survey::Item& item) {
        if (item.part == nullptr) return false;
        const auto [tensor, region, replica] = source.find(item.rank, item.row, *item.part);
        const std::size_t replicas = source.regions_of(tensor)[region].replicas.size();
        if (replicas == 1 || (subset && !only.contains(tables_.tensors[tensor].name))) return false;
        stakes_.push_back({tensor, region, weight_of_replica(replica, replicas)});
        return true;
      }) {}

void ReplicaCheck::run(Device& device, std::span<const Location> buffers, Agreement& agreement) {
  const std::exception_ptr failure = Agreement::failure_of([&] { survey_.run(device, buffers); });
  Digest surplus;
  for (std::size_t index = 0; index < stakes_.size(); ++index)
    surplus += survey_.digest_of(index) * stakes_[index].weight;
  agreement.add_up("comparing the source's replicas", failure, std::span(&surplus, 1), agreement.deadline());
  if (surplus != Digest()) explain(agreement);
}

void ReplicaCheck::explain(Agreement& agreement) const {
  std::vector<Digest> surplus(tables_.tensors.size());
  for (std::size_t index = 0; index < stakes_.size(); ++index) {
    surplus[stakes_[index].tensor] += survey_.digest_of(index) * stakes_[index].weight;
  }
  const std::optional<int> tensor = first_uneven(agreement, std::move(surplus));

  std::vector<Sighting> own;
  for (std::size_t index = 0; index < stakes_.size(); ++index) {
    const Survey::Item& item = survey_.items()[index];
    if (stakes_[index].tensor == tensor)
      own.push_back({stakes_[index].region, item.rank, item.row, survey_.digest_of(index)});
  }
  std::map<int, Sighting> first_of_region;
  for (const Sighting& sighting : agreement.gather_records<Sighting>("comparing a tensor's replicas", own)) {
    const Sighting& first = first_of_region.try_emplace(sighting.region, sighting).first->second;
    if (!tensor || first.digest == sighting.digest) continue;
    fail("the replicas of {} differ, between {} on source rank {} and {} on source rank {}",
         tables_.tensors[*tensor].name, tables_.buffers.at(first.row).label.name, first.rank,
         tables_.buffers.at(sighting.row).label.name, sighting.rank);
  }
  fail<SystemError>("the digests of the source's replicas did not add up, though those of each tensor do");
}

}  // namespace reshard
