#pragma once

#include <span>

#include "resharder/collective/collective.h"
#include "resharder/digest/scan.h"
#include "resharder/digest/verifier.h"

namespace reshard {

/// Finds out whether an update can leave the frozen tensors out. It takes nobody's word for that: each side reads its
/// own, so a trainer may have changed them after all, and an engine may have dropped or repacked them.
class FrozenCheck {
 public:
  /// Keeps a reference to `schedule`, which must have frozen tensors and a digest plan.
  FrozenCheck(const Schedule& schedule, std::int64_t task_bytes);

  /// Collective, just before each update streams. `last` has the partial digests of the one before, and is null if this
  /// process needs everything. Returns whether both sides still hold what that one left.
  [[nodiscard]] bool run(Device& device, std::span<const Location> buffers, const DigestVerifier* last,
                         Collective& collective);

 private:
  const Schedule& schedule_;
  DigestScan sources_;
  DigestScan targets_;
  Digest sent_;
};

}  // namespace reshard
