#include "resharder/trips.h"

#include <map>

namespace reshard {
namespace {

bool is_matrix(const Route& route) { return route.box.size() == 2; }

/// Where in the source a route reads, or would if it were moved `widths` times its width along the rows.
auto place(const Route& route, int widths = 0) {
  const Interval columns = route.box[1];
  const std::int64_t shift = widths * columns.size();
  return std::tuple(route.source.rank, route.source.use, route.source.part, route.box[0],
                    Interval{columns.begin + shift, columns.end + shift});
}

}  // namespace

std::vector<Trip> separate_trips(std::vector<Route> routes) {
  std::vector<Trip> trips;
  trips.reserve(routes.size());
  for (Route& route : routes) trips.push_back({std::move(route)});
  return trips;
}

std::vector<Trip> shared_trips(std::vector<Route> routes, int process) {
  std::map<decltype(place(routes[0])), std::size_t> kept;
  for (std::size_t index = 0; index < routes.size(); ++index) {
    const Route& route = routes[index];
    if (route.path.readers.empty() && is_matrix(route)) kept.try_emplace(place(route), index);
  }

  std::vector<std::optional<std::size_t>> rider_of(routes.size());
  std::vector<bool> rides(routes.size());
  for (std::size_t index = 0; index < routes.size(); ++index) {
    const Route& route = routes[index];
    if (route.path.sender != process || route.path.readers.empty() || !is_matrix(route)) continue;
    auto neighbour = kept.find(place(route, -1));
    if (neighbour == kept.end()) neighbour = kept.find(place(route, 1));
    if (neighbour == kept.end()) continue;
    rider_of[index] = neighbour->second;
    rides[neighbour->second] = true;
    kept.erase(neighbour);
  }

  std::vector<Trip> trips;
  for (std::size_t index = 0; index < routes.size(); ++index) {
    if (rides[index]) continue;
    Trip& trip = trips.emplace_back(Trip{std::move(routes[index])});
    if (const std::optional<std::size_t> rider = rider_of[index]) trip.rider = std::move(routes[*rider]);
  }
  return trips;
}

}  // namespace reshard
