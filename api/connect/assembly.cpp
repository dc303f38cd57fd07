#include "api/connect/assembly.h"

#include <set>

#include "interface/layout/join.h"
#include "interface/layout/tables.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

std::uint64_t read_digest(const Json& value) {
  if (!value.is_number_unsigned()) fail("a buffer list's digest is no number of 64 bits");
  return value.get<std::uint64_t>();
}

int read_rank(const Json& value) {
  const std::int64_t rank = as_integer(value);
  if (rank < 0 || rank >= kMaxRanks) fail("there can be no rank {}", rank);
  return static_cast<int>(rank);
}

/// The ranks of this process that are the first anywhere with their buffer lists.
std::set<int> first_of_their_kind(Collective& collective, const std::map<int, std::uint64_t>& digests) {
  std::set<std::uint64_t> seen;
  std::set<int> firsts;
  for (const std::string& text : collective.all_gather("comparing layouts", Json(digests).dump())) {
    reading_json([&] {
      for (const Json& pair : parse_json(text)) {
        const int rank = read_rank(pair.at(0));
        if (seen.insert(read_digest(pair.at(1))).second && digests.contains(rank)) firsts.insert(rank);
      }
    });
  }
  return firsts;
}

Layout join(const std::vector<std::string>& contributions) {
  std::map<std::uint64_t, Layout> buffer_lists;
  std::map<int, OwnLayout> ranks;
  for (const std::string& text : contributions) {
    for (const Json& entry : parse_json(text)) {
      const Layout layout = Layout::from_json(entry.at("layout").get_ref<const std::string&>());
      const Layout& buffer_list = buffer_lists.try_emplace(read_digest(entry.at("buffer_list")), layout).first->second;
      const int rank = read_rank(entry.at("rank"));
      if (!ranks.try_emplace(rank, OwnLayout{buffer_list, layout}).second) fail("rank {} is there twice", rank);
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

std::string assemble_layout(Collective& collective, const std::map<int, Layout>& own) {
  std::map<int, std::uint64_t> digests;
  for (const auto& [rank, layout] : own) digests[rank] = buffer_list_digest(layout);
  const std::set<int> firsts = first_of_their_kind(collective, digests);

  std::string text;
  collective.run_all("writing layouts out", [&] {
    Json entries = Json::array();
    for (const auto& [rank, layout] : own) {
      const Layout sent = firsts.contains(rank) ? layout : without_buffer_list(layout);
      entries.push_back({{"rank", rank}, {"buffer_list", digests.at(rank)}, {"layout", sent.to_json()}});
    }
    text = entries.dump();
  });
  const std::vector<std::string> contributions = collective.gather("collecting layouts", text);
  collective.run_all("joining layouts", [&] {
    text = contributions.empty() ? "" : reading_json([&] { return join(contributions); }).to_json();
  });
  return std::move(collective.all_gather("sharing the layout", text).front());
}

}  // namespace reshard
