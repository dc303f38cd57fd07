#include "api/assembly.h"

#include <set>

#include "interface/json.h"
#include "interface/layout_join.h"

namespace reshard {
namespace {

/// The ranks of this process that are the first anywhere with their outlines.
std::set<int> first_of_their_kind(Agreement& agreement, const std::map<int, std::uint64_t>& digests) {
  std::set<std::uint64_t> seen;
  std::set<int> firsts;
  for (const std::string& text : agreement.gather("comparing layouts", Json(digests).dump())) {
    for (const auto& [rank, digest] :
         reading_json([&] { return parse_json(text).get<std::map<int, std::uint64_t>>(); })) {
      if (seen.insert(digest).second && digests.contains(rank)) firsts.insert(rank);
    }
  }
  return firsts;
}

Layout join(const std::vector<std::string>& contributions) {
  std::map<std::uint64_t, Layout> outlines;
  std::map<int, OwnLayout> ranks;
  for (const std::string& text : contributions) {
    for (const Json& entry : parse_json(text)) {
      const Layout layout = Layout::from_json(entry.at("layout").get_ref<const std::string&>());
      const Layout& outline = outlines.try_emplace(entry.at("outline").get<std::uint64_t>(), layout).first->second;
      ranks.try_emplace(entry.at("rank").get<int>(), OwnLayout{outline, layout});
    }
  }
  std::vector<OwnLayout> in_order;
  for (const auto& [rank, layout] : ranks) {
    if (rank != std::ssize(in_order)) fail("no process has rank {}", in_order.size());
    in_order.push_back(layout);
  }
  return join_ranks(in_order);
}

}  // namespace

std::string assemble_layout(Agreement& agreement, const std::map<int, Layout>& own) {
  std::map<int, std::uint64_t> digests;
  for (const auto& [rank, layout] : own) digests[rank] = outline_digest(layout);
  const std::set<int> firsts = first_of_their_kind(agreement, digests);

  std::string text;
  agreement.together("writing layouts out", [&] {
    Json entries = Json::array();
    for (const auto& [rank, layout] : own) {
      const Layout sent = firsts.contains(rank) ? layout : without_outline(layout);
      entries.push_back({{"rank", rank}, {"outline", digests.at(rank)}, {"layout", sent.to_json()}});
    }
    text = entries.dump();
  });
  const std::vector<std::string> contributions = agreement.gather_at_first("collecting layouts", text);
  agreement.together("joining layouts", [&] {
    text = contributions.empty() ? "" : reading_json([&] { return join(contributions); }).to_json();
  });
  return std::move(agreement.gather("sharing the layout", text).front());
}

}  // namespace reshard
