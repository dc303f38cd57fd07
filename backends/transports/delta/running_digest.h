#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/devices/cpu/kernels/differences.h"
#include "interface/copy.h"

namespace reshard {

/// The digests of what lies in one bucket, kept up from update to update. `partials` are the verifier's.
class RunningDigest {
 public:
  /// `contents` are copies out of the bucket, in its order, each with its place.
  explicit RunningDigest(std::span<const Copy> contents);

  void take_anew(ConstMemory bucket, std::span<const PartialDigest> partials);
  /// `bucket` differs from what it was `before` in the `changed` units, and no others.
  void follow(ConstMemory bucket, ConstMemory before, Units changed, std::span<const PartialDigest> partials);
  void add_to(std::span<PartialDigest> partials) const;

  [[nodiscard]] std::int64_t bytes() const { return std::ssize(runs_) * static_cast<std::int64_t>(sizeof(Run)); }

 private:
  /// Rows that add to one partial digest.
  struct Run {
    Copy copy;
    Digest digest;
  };

  std::vector<Run> runs_;
};

}  // namespace reshard
