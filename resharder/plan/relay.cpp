#include "resharder/plan/relay.h"

#include <map>

namespace reshard {

std::vector<Path> hops_of(const Path& path, std::span<const int> host, Relays relays) {
  if (relays == Relays::nowhere) return {path};
  std::vector<Path> hops{{path.sender, {}}};
  std::map<int, std::size_t> hop_of_host{{host[path.sender], 0}};
  for (const int reader : path.readers) {
    const auto [hop, is_first] = hop_of_host.try_emplace(host[reader], hops.size());
    const std::size_t into_hosts = relays == Relays::anywhere ? hops.size() - 1 : 0;
    hops[is_first ? into_hosts : hop->second].readers.push_back(reader);
    if (is_first) hops.push_back({reader, {}});
  }
  std::erase_if(hops, [&](const Path& hop) { return hop.readers.empty() && hop.sender != path.sender; });
  return hops;
}

}  // namespace reshard
