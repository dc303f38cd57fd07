#pragma once

#include <span>
#include <vector>

#include "resharder/collective/collective.h"
#include "resharder/digest/scan.h"
#include "resharder/plan/proof.h"

namespace reshard {

/// A ReplicaCheck compares a source's replicas with one another, by digest, wherever they are.
class ReplicaCheck {
 public:
  /// Keeps a reference to the layout's tables.
  ReplicaCheck(const TensorIndex& source, const LocalRanks& local, const Subset& subset = {});

  /// Collective. Throws an InputError that names a tensor and two ranks, unless all replicas are equal.
  void run(Device& device, std::span<const Location> buffers, Collective& collective);

 private:
  /// A scanned item's part in a sum that is zero if all replicas are equal.
  struct WeightedItem {
    int tensor = 0;
    int region = 0;
    Digest weight;
  };

  [[noreturn]] void explain(Collective& collective) const;

  const LayoutTables& tables_;
  std::vector<WeightedItem> weighted_;
  DigestScan scan_;
};

}  // namespace reshard
