#include "api/connect/bootstrap.h"

#include <algorithm>
#include <map>
#include <random>

#include "interface/support/host.h"
#include "interface/support/json.h"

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

/// What a process says of its ranks of one side.
struct SideInfo {
  std::vector<std::int64_t> ranks;
  std::int64_t count = 0;  ///< Of the whole side's ranks.
  std::string layout;

  bool operator==(const SideInfo&) const = default;
};

struct PeerInfo {
  SideInfo source;
  SideInfo target;
  std::string machine;
  std::string host;
  std::string gpu;
  std::vector<int> cores;
  std::int64_t epoch = 0;
};

std::string summary_of(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  return fmt::format("{} ranks, {} tensors, {} buffers, digest {:016x}", tables.ranks, tables.tensors.size(),
                     tables.buffers.size(), tables.digest);
}

template <class Endpoint>
Json describe(const std::vector<Endpoint*>& endpoints) {
  Json side{{"ranks", Json::array()}};
  for (const Endpoint* endpoint : endpoints) side["ranks"].push_back(endpoint->rank());
  if (endpoints.empty()) return side;
  side["count"] = endpoints.front()->layout().ranks();
  side["layout"] = summary_of(endpoints.front()->layout());
  return side;
}

SideInfo read_side(const Json& json) {
  std::vector<std::int64_t> ranks = as_integers(json.at("ranks"));
  if (ranks.empty()) return {};
  const std::int64_t count = as_integer(json.at("count"));
  if (count > kMaxRanks) fail("a side cannot have {} ranks", count);
  for (const std::int64_t rank : ranks) {
    if (rank < 0 || rank >= count) fail("there is no rank {} among {}", rank, count);
  }
  return {std::move(ranks), count, json.at("layout").get<std::string>()};
}

PeerInfo read_info(const Json& json) {
  std::vector<int> cores;
  for (const std::int64_t core : as_integers(json.at("cores"))) {
    if (!std::in_range<int>(core) || (!cores.empty() && core <= cores.back())) fail("core {} is out of order", core);
    cores.push_back(static_cast<int>(core));
  }
  return {read_side(json.at("source")),       read_side(json.at("target")),      json.at("machine").get<std::string>(),
          json.at("host").get<std::string>(), json.at("gpu").get<std::string>(), std::move(cores),
          as_integer(json.at("epoch"))};
}

std::vector<PeerInfo> exchange_infos(Collective& collective, const std::string& own) {
  const ControlPlane& control = collective.control();
  const std::vector<std::string> texts = collective.all_gather("sharing the ranks", own);
  std::vector<PeerInfo> infos;
  for (const std::string& text : texts) {
    try {
      infos.push_back(reading_json([&] { return read_info(parse_json(text)); }));
    } catch (const InputError& error) {
      fail<PeerError>("the info of {} is malformed: {}", control.name_of(static_cast<int>(infos.size())), error.what());
    }
  }
  const PeerInfo sent = read_info(parse_json(own));
  if (const PeerInfo& back = infos[control.process()];
      back.source != sent.source || back.target != sent.target || back.cores != sent.cores) {
    fail<PeerError>("{} has changed this process's info", control.name_of(0));
  }
  return infos;
}

/// The process of each of a side's ranks.
std::vector<int> locate(std::string_view name, SideInfo PeerInfo::*side, const std::vector<PeerInfo>& infos) {
  const auto first = std::ranges::find_if(infos, [&](const PeerInfo& info) { return !(info.*side).ranks.empty(); });
  if (first == infos.end()) fail("no process has a {} rank", name);
  const SideInfo& model = (*first).*side;
  constexpr int kNone = -1;
  std::vector<int> process_of(model.count, kNone);
  for (int process = 0; process < std::ssize(infos); ++process) {
    const SideInfo& own = infos[process].*side;
    if (!own.ranks.empty() && (own.layout != model.layout || own.count != model.count)) {
      fail(R"(processes disagree on the {} layout: process {} has "{}", but process {} has "{}")", name,
           first - infos.begin(), model.layout, process, own.layout);
    }
    for (const std::int64_t rank : own.ranks) {
      if (process_of[rank] != kNone) {
        fail("{} rank {} is there twice, on processes {} and {}", name, rank, process_of[rank], process);
      }
      process_of[rank] = process;
    }
  }
  if (const auto gap = std::ranges::find(process_of, kNone); gap != process_of.end()) {
    fail("no process has {} rank {} of {}", name, gap - process_of.begin(), process_of.size());
  }
  return process_of;
}

template <class Endpoint>
Layout share_layout(Collective& collective, const std::vector<Endpoint*>& endpoints, std::vector<int> process_of_rank) {
  const int owner = process_of_rank.front();
  std::ranges::sort(process_of_rank);
  const auto hosts = std::unique(process_of_rank.begin(), process_of_rank.end()) - process_of_rank.begin();
  if (hosts == collective.control().processes()) return endpoints.front()->layout();

  std::string text;
  collective.run_all("writing a layout out", [&] {
    if (collective.control().process() == owner) text = endpoints.front()->layout().to_json();
  });
  text = std::move(collective.all_gather("sharing a layout", text)[owner]);
  if (!endpoints.empty()) return endpoints.front()->layout();
  Layout layout = Layout::from_json(text);
  if (layout.ranks() != std::ssize(process_of_rank)) {
    fail<PeerError>("{} sent a layout of {} ranks, and not {}", collective.control().name_of(owner), layout.ranks(),
                    std::ssize(process_of_rank));
  }
  return layout;
}

}  // namespace

Topology bootstrap(Collective& collective, Endpoints& endpoints, const std::string& gpu) {
  std::string own;
  collective.run_all("listing the ranks", [&] {
    sort_and_check("source", endpoints.sources);
    sort_and_check("target", endpoints.sinks);
    std::random_device random;
    own = Json{{"source", describe(endpoints.sources)},
               {"target", describe(endpoints.sinks)},
               {"machine", machine_identity()},
               {"host", host_identity()},
               {"gpu", gpu},
               {"cores", allowed_cores()},
               {"epoch", std::uniform_int_distribution<std::int64_t>()(random)}}
              .dump();
  });
  const std::vector<PeerInfo> infos = exchange_infos(collective, own);

  // From here on every process works from the same infos, and so finds the same faults.
  RankPlacement placement{locate("source", &PeerInfo::source, infos), locate("target", &PeerInfo::target, infos), {}};
  const PeerInfo& mine = infos[collective.control().process()];
  std::map<std::string, int> hosts;
  std::vector<std::vector<int>> neighbors_cores;
  std::vector<std::string> gpus;
  for (const PeerInfo& info : infos) {
    gpus.push_back(info.gpu);
    placement.host.push_back(hosts.try_emplace(info.host, hosts.size()).first->second);
    if (info.machine == mine.machine) neighbors_cores.push_back(info.cores);
  }
  Layout source = share_layout(collective, endpoints.sources, placement.source_process);
  Layout target = share_layout(collective, endpoints.sinks, placement.target_process);
  return {std::move(source),
          std::move(target),
          std::move(placement),
          static_cast<std::uint64_t>(infos.front().epoch),
          fair_share(mine.cores, neighbors_cores),
          std::move(gpus)};
}

}  // namespace reshard
