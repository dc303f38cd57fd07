#include "resharder/relay.h"

#include <map>

namespace reshard {

std::vector<Path> hops_of(const Path& path, std::span<const int> host) {
  std::vector<Path> hops{{path.sender, {}}};
  std::map<int, std::size_t> hop_of_host{{host[path.sender], 0}};
  for (const int reader : path.readers) {
    const auto [hop, is_first] = hop_of_host.try_emplace(host[reader], hops.size());
    hops[is_first ? hops.size() - 1 : hop->second].readers.push_back(reader);
    if (is_first) hops.push_back({reader, {}});
  }
  if (hops.size() > 1 && hops.back().readers.empty()) hops.pop_back();
  return hops;
}

}  // namespace reshard
