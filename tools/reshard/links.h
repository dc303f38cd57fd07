// This works out what an update asks of the links between hosts.
#pragma once

#include <vector>

#include "interface/support/json.h"
#include "resharder/plan/planner.h"

namespace reshard::cli {

struct Cluster {
  std::vector<int> host_of_process;
  std::vector<double> bytes_per_second;  ///< Of each host's whole link, each way.

  /// Adds as many hosts of `gpus` as `processes` more need. Consecutive processes fill one host before the next.
  void add(int processes, int gpus, double rate);
};

/// The fields of `plan --json` that say what each link carries in one update. `traffic` must have been planned for the
/// cluster's hosts.
[[nodiscard]] Json describe_links(const BytesByPath& traffic, const Cluster& cluster);

}  // namespace reshard::cli
