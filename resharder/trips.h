#pragma once

#include <optional>
#include <vector>

#include "resharder/planner.h"

namespace reshard {

/// A route, and perhaps another that stays within the sender and is copied along with it.
struct Trip {
  Route route;
  std::optional<Route> rider = {};  ///< Has the shape of `route`.
};

/// A trip for each route.
[[nodiscard]] std::vector<Trip> separate_trips(std::vector<Route> routes);

/// Where `process` keeps one part of some rows and sends the part beside it, both make one trip. The source
/// is then read once and in order; apart, each would draw some of the other's bytes from memory too.
[[nodiscard]] std::vector<Trip> shared_trips(std::vector<Route> routes, int process);

}  // namespace reshard
