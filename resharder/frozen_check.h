#pragma once

#include <span>

#include "resharder/agreement.h"
#include "resharder/ledger.h"
#include "resharder/survey.h"

namespace reshard {

/// Finds out whether an update can leave the frozen tensors out. It takes nobody's word for that: each side reads its
/// own, so a trainer may have changed them after all, and an engine may have dropped or repacked them.
class FrozenCheck {
 public:
  /// Keeps a reference to `schedule`, which must have books.
  FrozenCheck(const Schedule& schedule, std::int64_t task_bytes);

  /// Collective, just before each update streams. `last` has the tallies of the one before, and is null if this
  /// process needs everything. Returns whether both sides still hold what that one left.
  [[nodiscard]] bool run(Device& device, std::span<const Location> buffers, const Ledger* last, Agreement& agreement);

 private:
  [[nodiscard]] Digest written(const Ledger& ledger) const;

  const Schedule& schedule_;
  Survey sources_;
  Survey targets_;
  Digest sent_;
};

}  // namespace reshard
