#include "resharder/plan/fused_routes.h"

#include <map>

namespace reshard {
namespace {

bool is_matrix(const Route& route) { return route.box.size() == 2; }

/// Where in the source a route reads, or would if it were moved `widths` times its width along the rows.
auto place(const Route& route, int widths = 0) {
  const Interval columns = route.box[1];
  const std::int64_t shift = widths * columns.size();
  return std::tuple(route.source.rank, route.source.use, route.source.slice, route.box[0],
                    Interval{columns.begin + shift, columns.end + shift});
}

}  // namespace

std::vector<FusedRoute> fuse_routes(std::vector<Route> routes, std::optional<int> process) {
  std::map<decltype(place(routes[0])), std::size_t> kept;
  for (std::size_t index = 0; index < routes.size(); ++index) {
    const Route& route = routes[index];
    if (process && route.path.readers.empty() && is_matrix(route)) kept.try_emplace(place(route), index);
  }

  std::vector<std::optional<std::size_t>> fused_copy_of(routes.size());
  std::vector<bool> is_fused(routes.size());
  for (std::size_t index = 0; index < routes.size(); ++index) {
    const Route& route = routes[index];
    if (route.path.sender != process || route.path.readers.empty() || !is_matrix(route)) continue;
    auto neighbor = kept.find(place(route, -1));
    if (neighbor == kept.end()) neighbor = kept.find(place(route, 1));
    if (neighbor == kept.end()) continue;
    fused_copy_of[index] = neighbor->second;
    is_fused[neighbor->second] = true;
    kept.erase(neighbor);
  }

  std::vector<FusedRoute> fused_routes;
  for (std::size_t index = 0; index < routes.size(); ++index) {
    if (is_fused[index]) continue;
    FusedRoute& fused = fused_routes.emplace_back(FusedRoute{std::move(routes[index])});
    if (const std::optional<std::size_t> fused_copy = fused_copy_of[index])
      fused.fused_copy = std::move(routes[*fused_copy]);
  }
  return fused_routes;
}

}  // namespace reshard
