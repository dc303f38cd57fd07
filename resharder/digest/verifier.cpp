#include "resharder/digest/verifier.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "interface/digest.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// What one process knows of a tensor in one buffer of one target rank.
struct RankDigests {
  int rank = 0;
  int row = 0;
  Digest sent;
  Digest received;
};

}  // namespace

DigestVerifier::Residual& DigestVerifier::Residual::operator+=(const Residual& other) {
  difference += other.difference;
  model += other.model;
  miscounted += other.miscounted;
  return *this;
}

DigestVerifier::DigestVerifier(const Schedule& schedule)
    : digest_plan_(schedule.digest_plan.value()), target_(schedule.targets.tables()) {
  constexpr std::uint64_t kRankKey = 1;
  constexpr std::uint64_t kRowKey = std::uint64_t{1} << 32;
  std::vector<Digest> of_rank_set;
  for (const std::vector<int>& ranks : digest_plan_.rank_sets) {
    Digest& sum = of_rank_set.emplace_back();
    for (const int rank : ranks) sum += digest::multiplier(kRankKey, rank);
  }
  std::vector<std::optional<std::uint64_t>> keys(target_.tensors.size());
  partials_.reserve(digest_plan_.entries.size());
  weights_.reserve(digest_plan_.entries.size());
  for (const DigestEntry& entry : digest_plan_.entries) {
    std::optional<std::uint64_t>& key = keys[tensor_of(entry)];
    if (!key) key = digest::key_of(target_.tensors[tensor_of(entry)]);
    partials_.push_back({*key});
    const Digest weight = of_rank_set[entry.rank_set] * digest::multiplier(kRowKey, entry.row);
    Digest& signed_weight = weights_.emplace_back();
    if (entry.kind == DigestEntry::Kind::sent) signed_weight += weight;
    if (entry.kind == DigestEntry::Kind::received) signed_weight -= weight;
  }
}

int DigestVerifier::tensor_of(const DigestEntry& entry) const {
  return target_.buffers[entry.row].tensors[entry.slice->member];
}

void DigestVerifier::clear(std::size_t first) {
  for (PartialDigest& partial : partials().subspan(first)) partial = {partial.key};
}

DigestVerifier::Residual DigestVerifier::residual() const {
  Residual residual;
  for (std::size_t index = 0; index < partials_.size(); ++index) {
    const PartialDigest& partial = partials_[index];
    const DigestEntry& entry = digest_plan_.entries[index];
    residual.difference += partial.digest * weights_[index];
    if (entry.counts) residual.model += partial.digest;
    if (partial.elements != entry.elements) ++residual.miscounted;
  }
  return residual;
}

void DigestVerifier::explain(Collective& collective) const {
  collective.run_all("counting what was written", [&] {
    for (std::size_t index = 0; index < partials_.size(); ++index) {
      const DigestEntry& entry = digest_plan_.entries[index];
      if (partials_[index].elements == entry.elements) continue;
      fail<SystemError>("{} elements of {} were {} for target rank {}, and not {}", partials_[index].elements,
                        target_.tensors[tensor_of(entry)].name,
                        entry.kind == DigestEntry::Kind::sent ? "packed" : "written",
                        fmt::join(digest_plan_.rank_sets[entry.rank_set], ", "), entry.elements);
    }
  });

  std::vector<Digest> difference(target_.tensors.size());
  for (std::size_t index = 0; index < partials_.size(); ++index) {
    difference[tensor_of(digest_plan_.entries[index])] += partials_[index].digest * weights_[index];
  }
  const std::optional<int> tensor = first_mismatch(collective, std::move(difference));

  std::vector<RankDigests> own;
  for (std::size_t index = 0; index < partials_.size(); ++index) {
    const DigestEntry& entry = digest_plan_.entries[index];
    if (tensor_of(entry) != tensor || entry.kind == DigestEntry::Kind::kept) continue;
    for (const int rank : digest_plan_.rank_sets[entry.rank_set]) {
      RankDigests& reported = own.emplace_back(RankDigests{rank, entry.row, {}, {}});
      (entry.kind == DigestEntry::Kind::sent ? reported.sent : reported.received) = partials_[index].digest;
    }
  }
  std::map<std::pair<int, int>, RankDigests> sums;
  for (const RankDigests& reported : collective.all_gather_records<RankDigests>("comparing a tensor's digests", own)) {
    RankDigests& sum = sums[{reported.rank, reported.row}];
    sum.sent += reported.sent;
    sum.received += reported.received;
  }
  for (const auto& [place, sum] : sums) {
    if (!tensor || sum.sent == sum.received) continue;
    fail<SystemError>(
        "{} did not reach target rank {} as it was sent: its digest was {} when packed, and {} when written",
        target_.tensors[*tensor].name, place.first, to_string(sum.sent), to_string(sum.received));
  }
  fail<SystemError>("the digests of the update did not add up, though those of each tensor do");
}

std::optional<int> first_mismatch(Collective& collective, std::vector<Digest> difference) {
  collective.all_reduce("looking for a tensor that differs", nullptr, std::span(difference), collective.deadline());
  const auto found = std::ranges::find_if(difference, [](Digest digest) { return digest != Digest(); });
  if (found == difference.end()) return std::nullopt;
  return static_cast<int>(found - difference.begin());
}

}  // namespace reshard
