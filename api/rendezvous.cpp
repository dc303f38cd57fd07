#include "api/rendezvous.h"

#include <algorithm>
#include <map>
#include <random>

#include "api/cores.h"
#include "backends/shm/host.h"
#include "interface/json.h"

namespace reshard {
namespace {

template <class Endpoint>
void sort_and_check(std::string_view side, std::vector<Endpoint*>& endpoints) {
  if (std::ranges::find(endpoints, nullptr) != endpoints.end()) fail("a {} rank is a null pointer", side);
  std::ranges::sort(endpoints, {}, &Endpoint::rank);
  for (const Endpoint* endpoint : endpoints) {
    const Layout& layout = endpoint->layout();
    if (endpoint->rank() < 0 || endpoint->rank() >= layout.ranks()) {
      fail("there is no {} rank {} in a layout of {}", side, endpoint->rank(), layout.ranks());
    }
    if (layout != endpoints.front()->layout()) {
      fail("{} ranks {} and {} disagree on the layout", side, endpoints.front()->rank(), endpoint->rank());
    }
  }
}

template <class Endpoint>
Json describe(const std::vector<Endpoint*>& endpoints) {
  Json side{{"ranks", Json::array()}};
  for (const Endpoint* endpoint : endpoints) side["ranks"].push_back(endpoint->rank());
  if (endpoints.empty()) return side;
  const LayoutTables& tables = tables_of(endpoints.front()->layout());
  side["count"] = tables.ranks;
  side["layout"] = fmt::format("{} ranks, {} tensors, {} buffers, digest {:016x}", tables.ranks, tables.tensors.size(),
                               tables.buffers.size(), tables.digest);
  return side;
}

/// The process of each of a side's ranks.
std::vector<int> locate(const char* side, const std::vector<Json>& cards) {
  const auto first = std::ranges::find_if(cards, [&](const Json& card) { return !card.at(side).at("ranks").empty(); });
  if (first == cards.end()) fail("no process has a {} rank", side);
  const Json& layout = first->at(side).at("layout");
  std::vector<int> process_of(first->at(side).at("count").get<int>(), Hosting::kAbsent);
  for (int process = 0; process < std::ssize(cards); ++process) {
    const Json& own = cards[process].at(side);
    if (own.value("layout", layout) != layout) {
      fail("processes disagree on the {} layout: process {} has {}, but process {} has {}", side, first - cards.begin(),
           layout.dump(), process, own.at("layout").dump());
    }
    for (const int rank : own.at("ranks").get<std::vector<int>>()) {
      if (process_of.at(rank) != Hosting::kAbsent) {
        fail("{} rank {} is there twice, on processes {} and {}", side, rank, process_of[rank], process);
      }
      process_of[rank] = process;
    }
  }
  if (const auto gap = std::ranges::find(process_of, Hosting::kAbsent); gap != process_of.end()) {
    fail("no process has {} rank {} of {}", side, gap - process_of.begin(), process_of.size());
  }
  return process_of;
}

template <class Endpoint>
Layout share_layout(Agreement& agreement, const std::vector<Endpoint*>& endpoints, std::vector<int> process_of_rank) {
  const int owner = process_of_rank.front();
  std::ranges::sort(process_of_rank);
  const auto hosts = std::unique(process_of_rank.begin(), process_of_rank.end()) - process_of_rank.begin();
  if (hosts == agreement.control().processes()) return endpoints.front()->layout();

  std::string text;
  agreement.together("writing a layout out", [&] {
    if (agreement.control().process() == owner) text = endpoints.front()->layout().to_json();
  });
  text = std::move(agreement.gather("sharing a layout", text)[owner]);
  return endpoints.empty() ? Layout::from_json(text) : endpoints.front()->layout();
}

std::uint64_t random_epoch() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

}  // namespace

Roster meet(Agreement& agreement, Endpoints& endpoints) {
  std::string own;
  agreement.together("listing the ranks", [&] {
    sort_and_check("source", endpoints.sources);
    sort_and_check("target", endpoints.sinks);
    own = Json{{"source", describe(endpoints.sources)},
               {"target", describe(endpoints.sinks)},
               {"machine", shm::machine_identity()},
               {"host", shm::host_identity()},
               {"cores", allowed_cores()},
               {"epoch", random_epoch()}}
              .dump();
  });
  std::vector<Json> cards;
  for (const std::string& card : agreement.gather("sharing the ranks", own)) cards.push_back(parse_json(card));

  // From here on every process works from the same cards, and so finds the same faults.
  Hosting hosting{locate("source", cards), locate("target", cards), {}};
  const Json& mine = cards[agreement.control().process()];
  std::map<std::string, int> hosts;
  std::vector<std::vector<int>> neighbours_cores;
  for (const Json& card : cards) {
    hosting.host.push_back(hosts.try_emplace(card.at("host").get<std::string>(), hosts.size()).first->second);
    if (card.at("machine") == mine.at("machine")) neighbours_cores.push_back(card.at("cores").get<std::vector<int>>());
  }
  Layout source = share_layout(agreement, endpoints.sources, hosting.source_process);
  Layout target = share_layout(agreement, endpoints.sinks, hosting.target_process);
  return {std::move(source), std::move(target), std::move(hosting), cards.front().at("epoch").get<std::uint64_t>(),
          fair_share(mine.at("cores").get<std::vector<int>>(), neighbours_cores)};
}

}  // namespace reshard
