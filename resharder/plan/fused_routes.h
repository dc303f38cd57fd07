#pragma once

#include <optional>
#include <vector>

#include "resharder/plan/planner.h"

namespace reshard {

/// A FusedRoute is a route, and perhaps another that stays within the sender and is copied along with it.
struct FusedRoute {
  Route route;
  std::optional<Route> fused_copy = {};  ///< Has the shape of `route`.
};

/// Where `process` keeps one part of some rows and sends the part beside it, both make one FusedRoute. The source
/// is then read once and in order; apart, each would draw some of the other's bytes from memory too.
/// With no `process`, none are fused.
[[nodiscard]] std::vector<FusedRoute> fuse_routes(std::vector<Route> routes, std::optional<int> process);

}  // namespace reshard
