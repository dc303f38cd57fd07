#include "links.h"

#include "resharder/plan/relay.h"

namespace reshard::cli {

void Cluster::add(int processes, const HostKind& kind) {
  for (int process = 0; process < processes; ++process) {
    if (process % kind.gpus == 0) bytes_per_second.push_back(kind.bytes_per_second);
    host_of_process.push_back(static_cast<int>(bytes_per_second.size()) - 1);
  }
}

std::vector<Link> load_links(const BytesByPath& traffic, const Cluster& cluster) {
  std::vector<Link> links;
  for (int host = 0; host < std::ssize(cluster.bytes_per_second); ++host) {
    links.push_back({host, "uplink", 0, cluster.bytes_per_second[host]});
    links.push_back({host, "downlink", 0, cluster.bytes_per_second[host]});
  }
  for (const auto& [path, bytes] : traffic) {
    for (const Path& hop : hops_of(path, cluster.host_of_process)) {
      const std::size_t from = cluster.host_of_process[hop.sender];
      for (const int reader : hop.readers) {
        const std::size_t to = cluster.host_of_process[reader];
        if (from == to) continue;
        links[2 * from].bytes += bytes;
        links[2 * to + 1].bytes += bytes;
      }
    }
  }
  return links;
}

}  // namespace reshard::cli
