#include "resharder/digest/replica_check.h"

#include <map>
#include <set>

#include "interface/digest.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "resharder/digest/verifier.h"

namespace reshard {
namespace {

struct ReplicaDigest {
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

ReplicaCheck::ReplicaCheck(const TensorIndex& source, const LocalRanks& local, const Subset& subset)
    : tables_(source.tables()),
      scan_(local, [&, only = subset ? std::set(subset->begin(), subset->end())
                                     : std::set<std::string>()](const DigestScan::Item& item) {
        if (item.slice == nullptr) return false;
        const auto [tensor, region, replica] = source.find(item.rank, item.row, *item.slice);
        const std::size_t replicas = source.regions_of(tensor)[region].replicas.size();
        if (replicas == 1 || (subset && !only.contains(tables_.tensors[tensor].name))) return false;
        weighted_.push_back({tensor, region, weight_of_replica(replica, replicas)});
        return true;
      }) {}

void ReplicaCheck::run(Device& device, std::span<const Location> buffers, Collective& collective) {
  const std::exception_ptr failure = failure_of([&] { scan_.run(device, buffers); });
  Digest difference;
  for (std::size_t index = 0; index < weighted_.size(); ++index)
    difference += scan_.digest_of(index) * weighted_[index].weight;
  collective.all_reduce("comparing the source's replicas", failure, std::span(&difference, 1), collective.deadline());
  if (difference != Digest()) explain(collective);
}

void ReplicaCheck::explain(Collective& collective) const {
  std::vector<Digest> difference(tables_.tensors.size());
  for (std::size_t index = 0; index < weighted_.size(); ++index) {
    difference[weighted_[index].tensor] += scan_.digest_of(index) * weighted_[index].weight;
  }
  const std::optional<int> tensor = first_mismatch(collective, std::move(difference));

  std::vector<ReplicaDigest> own;
  for (std::size_t index = 0; index < weighted_.size(); ++index) {
    const DigestScan::Item& item = scan_.items()[index];
    if (weighted_[index].tensor == tensor)
      own.push_back({weighted_[index].region, item.rank, item.row, scan_.digest_of(index)});
  }
  std::map<int, ReplicaDigest> first_of_region;
  for (const ReplicaDigest& replica_digest :
       collective.all_gather_records<ReplicaDigest>("comparing a tensor's replicas", own)) {
    const ReplicaDigest& first = first_of_region.try_emplace(replica_digest.region, replica_digest).first->second;
    if (!tensor || first.digest == replica_digest.digest) continue;
    fail("the replicas of {} differ, between {} on source rank {} and {} on source rank {}",
         tables_.tensors[*tensor].name, tables_.buffers.at(first.row).label.name, first.rank,
         tables_.buffers.at(replica_digest.row).label.name, replica_digest.rank);
  }
  fail<SystemError>("the digests of the source's replicas did not add up, though those of each tensor do");
}

}  // namespace reshard
