#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "resharder/plan/planner.h"

// This works out what an update asks of the links between hosts.

namespace reshard::cli {

/// The hosts of one side, which are all alike.
struct HostKind {
  int gpus = 1;
  double bytes_per_second = 1;  ///< Of the host's whole link, each way.
};

struct Cluster {
  std::vector<int> host_of_process;
  std::vector<double> bytes_per_second;  ///< Of each host.

  /// Adds as many hosts as `processes` more need. Consecutive processes fill one host before the next.
  void add(int processes, const HostKind& kind);
};

/// One direction of a host's link.
struct Link {
  int host = 0;
  std::string_view direction;  ///< "uplink" or "downlink"
  std::int64_t bytes = 0;
  double bytes_per_second = 1;

  [[nodiscard]] double seconds() const { return static_cast<double>(bytes) / bytes_per_second; }
};

/// Each host's uplink and then its downlink, with the weights that they carry in one update. `traffic` must have
/// been planned for the cluster's hosts.
[[nodiscard]] std::vector<Link> load_links(const BytesByPath& traffic, const Cluster& cluster);

}  // namespace reshard::cli
