#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "resharder/collective/collective.h"
#include "resharder/plan/schedule.h"

namespace reshard {

/// A DigestVerifier holds a process's partial digests. They prove that each target rank wrote what the senders packed
/// for it.
///
/// That takes one sum over all processes, of what was sent less what was received, with each target buffer of each rank
/// weighted by a number of its own. Only if it is not zero do the processes look for the tensor and the rank.
class DigestVerifier {
 public:
  /// One process's part, or the sum of all.
  struct Residual {
    Digest difference;
    Digest model;
    std::int64_t miscounted = 0;  ///< Partial digests with more or fewer elements than the layouts give them.

    Residual& operator+=(const Residual& other);
    [[nodiscard]] bool is_zero() const { return difference == Digest() && miscounted == 0; }
  };

  /// Keeps a reference to `schedule`, which must have a digest plan.
  explicit DigestVerifier(const Schedule& schedule);

  [[nodiscard]] std::span<PartialDigest> partials() { return partials_; }
  [[nodiscard]] std::span<const PartialDigest> partials() const { return partials_; }

  /// Those before the `first` stay, so the digest and audits still cover the passes that an update leaves out.
  void clear(std::size_t first = 0);
  [[nodiscard]] Residual residual() const;

  /// Collective, after a residual that is not zero. Throws a SystemError that names the tensor and the ranks.
  [[noreturn]] void explain(Collective& collective) const;

 private:
  [[nodiscard]] int tensor_of(const DigestEntry& entry) const;

  const DigestPlan& digest_plan_;
  const LayoutTables& target_;
  std::vector<PartialDigest> partials_;
  std::vector<Digest> weights_;
};

/// Collective. Adds up every process's `difference` of each tensor, and returns the first tensor with any, if there is
/// one.
[[nodiscard]] std::optional<int> first_mismatch(Collective& collective, std::vector<Digest> difference);

}  // namespace reshard
