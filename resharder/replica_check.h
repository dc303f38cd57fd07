#pragma once

#include <span>
#include <vector>

#include "resharder/agreement.h"
#include "resharder/proof.h"
#include "resharder/survey.h"

namespace reshard {

/// Compares a source's replicas with one another, by digest, wherever they are.
class ReplicaCheck {
 public:
  /// Keeps a reference to the layout's tables.
  ReplicaCheck(const Catalog& source, const LocalRanks& local, const Subset& subset = {});

  /// Collective. Throws an InputError that names a tensor and two ranks, unless all replicas are equal.
  void run(Device& device, std::span<const Location> buffers, Agreement& agreement);

 private:
  /// A surveyed item's part in a sum that is zero if all replicas are equal.
  struct Stake {
    int tensor = 0;
    int region = 0;
    Digest weight;
  };

  [[noreturn]] void explain(Agreement& agreement) const;

  const LayoutTables& tables_;
  std::vector<Stake> stakes_;
  Survey survey_;
};

}  // namespace reshard
