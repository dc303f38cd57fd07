#pragma once

#include <cstdint>

#include "resharder/collective/collective.h"
#include "resharder/plan/planner.h"
#include "resharder/update/update_runner.h"

namespace reshard {

/// What every process knows once all have met.
struct Topology {
  Layout source;
  Layout target;
  RankPlacement placement;        ///< Processes that can share memory have the same host.
  std::uint64_t epoch;            ///< Names this connection.
  int cores;                      ///< This process's share of those that it may run on.
  std::vector<std::string> gpus;  ///< The UUID of each process's, or nothing.
};

/// Sorts `endpoints` by rank, learns who hosts the other ranks, and fetches the layout of a side that this
/// process has no rank of. Throws on all processes unless each rank has one host and the layouts agree.
[[nodiscard]] Topology bootstrap(Collective& collective, Endpoints& endpoints, const std::string& gpu = {});

}  // namespace reshard
