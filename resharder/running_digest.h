#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "interface/copy.h"
#include "resharder/cpu/differences.h"

namespace reshard {

/// The digests of what lies in one bucket, kept up from update to update. `tallies` are the ledger's.
class RunningDigest {
 public:
  /// `contents` are copies out of the bucket, in its order, each with its place.
  explicit RunningDigest(std::span<const Copy> contents);

  void take_anew(ConstMemory bucket, std::span<const Tally> tallies);
  /// `bucket` differs from what it was `before` in the `changed` units, and no others.
  void follow(ConstMemory bucket, ConstMemory before, Units changed, std::span<const Tally> tallies);
  void add_to(std::span<Tally> tallies) const;

  [[nodiscard]] std::int64_t bytes() const { return std::ssize(runs_) * static_cast<std::int64_t>(sizeof(Run)); }

 private:
  /// Rows that add to one tally.
  struct Run {
    Copy copy;
    Digest digest;
  };

  std::vector<Run> runs_;
};

}  // namespace reshard
