#include "links.h"

#include <algorithm>

#include "resharder/plan/planner.h"

namespace reshard::cli {

void Cluster::add(int processes, int gpus, double rate) {
  for (int process = 0; process < processes; ++process) {
    if (process % gpus == 0) bytes_per_second.push_back(rate);
    host_of_process.push_back(static_cast<int>(bytes_per_second.size()) - 1);
  }
}

Json describe_links(const BytesByPath& traffic, const Cluster& cluster) {
  std::vector<std::int64_t> loads(2 * cluster.bytes_per_second.size());  // Each host's uplink, and then its downlink.
  std::int64_t between_hosts = 0;
  for (const auto& [path, bytes] : traffic) {
    for (const Path& hop : hops_of(path, cluster.host_of_process)) {
      const std::size_t from = cluster.host_of_process[hop.sender];
      for (const int reader : hop.readers) {
        const std::size_t to = cluster.host_of_process[reader];
        if (from == to) continue;
        loads[2 * from] += bytes;
        loads[2 * to + 1] += bytes;
        between_hosts += bytes;
      }
    }
  }
  std::vector<Json> links;
  for (std::size_t link = 0; link < loads.size(); ++link) {
    links.push_back({{"host", link / 2},
                     {"direction", link % 2 == 0 ? "uplink" : "downlink"},
                     {"bytes", loads[link]},
                     {"seconds", static_cast<double>(loads[link]) / cluster.bytes_per_second[link / 2]}});
  }
  const Json& busiest =
      *std::ranges::max_element(links, {}, [](const Json& link) { return link.at("seconds").get<double>(); });
  return {{"hosts", cluster.bytes_per_second.size()},
          {"links", links},
          {"bytes_between_hosts", between_hosts},
          {"busiest_link", between_hosts > 0 ? busiest : Json()},
          {"least_seconds", busiest.at("seconds")}};
}

}  // namespace reshard::cli
