#include "resharder/plan/planner.h"

#include <algorithm>

#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"

namespace reshard {
namespace {

// Smaller shares of a box would cost more in the tables than they gain.
constexpr std::int64_t kMinSharedElements = 1 << 16;

std::vector<int> round_robin(int ranks, int first_process, int processes) {
  std::vector<int> process_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) process_of[rank] = first_process + rank % processes;
  return process_of;
}

bool touches(const Path& path, int process) {
  return path.sender == process || std::ranges::binary_search(path.readers, process);
}

}  // namespace

RankPlacement RankPlacement::colocated(int source_ranks, int target_ranks, int processes) {
  return {round_robin(source_ranks, 0, processes), round_robin(target_ranks, 0, processes),
          std::vector<int>(processes)};
}

RankPlacement RankPlacement::separate(int source_ranks, int target_ranks, int source_processes, int target_processes) {
  return {round_robin(source_ranks, 0, source_processes), round_robin(target_ranks, source_processes, target_processes),
          std::vector<int>(source_processes + target_processes)};
}

Planner::Planner(const Layout& source, const Layout& target, RankPlacement placement, const Subset& subset)
    : source_(with_interleaves_of(target, source)),
      target_(with_interleaves_of(source, target)),
      placement_(std::move(placement)),
      source_tensors_(prove(source_, target_, subset)) {}

bool Planner::covers(const BufferRow& row) const {
  return row.tensors.empty() ||
         std::ranges::any_of(row.tensors, [&](int tensor) { return source_tensor(tensor) != kNotCovered; });
}

Planner::Pattern Planner::pattern(const BufferRow& row, int member) const {
  return {source_.form_of(source_tensor(row.tensors[member])), row.sharding, member};
}

std::vector<Planner::TargetBox> Planner::target_boxes_of(const BufferRow& row, int member) const {
  std::vector<TargetBox> target_boxes;
  std::map<std::tuple<const Box&, const std::int64_t&, const Strides&>, std::size_t> numbers;
  for (const auto& [shard, slice] : target_.slices_of(row.sharding, member)) {
    const auto [number, is_new] =
        numbers.try_emplace(std::tie(slice->box, slice->offset, slice->strides), target_boxes.size());
    if (is_new) target_boxes.push_back({slice, {}});
    std::vector<int>& ranks = target_boxes[number->second].ranks;
    ranks.insert(ranks.end(), shard->ranks.begin(), shard->ranks.end());
  }
  for (TargetBox& target_box : target_boxes) std::ranges::sort(target_box.ranks);
  return target_boxes;
}

/// A replica in the reader's process, or else one on its host. The search starts at `turn`, which spreads the work over
/// equally near replicas.
std::optional<std::size_t> Planner::nearby(std::span<const TensorIndex::Replica> replicas, int target_rank,
                                           std::size_t turn) const {
  const int reader = placement_.target_process[target_rank];
  std::optional<std::size_t> on_host;
  for (std::size_t step = 0; step < replicas.size(); ++step) {
    const std::size_t index = (turn + step) % replicas.size();
    const int sender = placement_.source_process[replicas[index].rank];
    if (sender == reader) return index;
    if (!on_host && placement_.host[sender] == placement_.host[reader]) on_host = index;
  }
  return on_host;
}

void Planner::append_routes(const Box& box, const TensorIndex::Region& region, std::size_t turn,
                            const TargetBox& target, std::vector<Route>& routes) const {
  const auto append = [&](const Box& part, const TensorIndex::Replica& replica, std::vector<int> ranks) {
    Path path{placement_.source_process[replica.rank], {}};
    for (const int rank : ranks) {
      if (placement_.target_process[rank] != path.sender) path.readers.push_back(placement_.target_process[rank]);
    }
    std::ranges::sort(path.readers);
    path.readers.erase(std::unique(path.readers.begin(), path.readers.end()), path.readers.end());
    routes.push_back({part, replica, target.slice, std::move(ranks), std::move(path)});
  };

  const std::span<const TensorIndex::Replica> replicas = region.replicas;
  // Links between hosts are slow, so there all replicas share a large box, by rows.
  const std::int64_t shares =
      box.empty() ? 1 : std::min({std::ssize(replicas), box[0].size(), element_count(box) / kMinSharedElements});
  std::map<std::size_t, std::vector<int>> ranks_by_replica;
  std::vector<int> far;
  for (const int rank : target.ranks) {
    const std::optional<std::size_t> near = nearby(replicas, rank, turn);
    (near || shares < 2 ? ranks_by_replica[near.value_or(turn % replicas.size())] : far).push_back(rank);
  }
  for (auto& [replica, ranks] : ranks_by_replica) append(box, replicas[replica], std::move(ranks));
  for (std::int64_t share = 0; !far.empty() && share < shares; ++share) {
    Box part = box;
    part[0] = {box[0].begin + box[0].size() * share / shares, box[0].begin + box[0].size() * (share + 1) / shares};
    append(part, replicas[(turn + share * replicas.size() / shares) % replicas.size()], far);
  }
}

std::vector<Route> Planner::routes(const BufferRow& row, int member, std::optional<int> process) const {
  const std::span<const TensorIndex::Region> regions = source_.regions_of(source_tensor(row.tensors[member]));
  const auto wanted = [&](int host_process) { return !process || host_process == *process; };
  std::vector<bool> sends;
  for (const TensorIndex::Region& region : regions) {
    sends.push_back(std::ranges::any_of(region.replicas, [&](const TensorIndex::Replica& replica) {
      return wanted(placement_.source_process[replica.rank]);
    }));
  }

  std::vector<Route> found;
  for (const TargetBox& target : target_boxes_of(row, member)) {
    const std::vector<int>& ranks = target.ranks;
    const bool reads = std::ranges::any_of(ranks, [&](int rank) { return wanted(placement_.target_process[rank]); });
    for (std::size_t index = 0; index < regions.size(); ++index) {
      if (!reads && !sends[index]) continue;
      if (const std::optional<Box> box = intersect(regions[index].box, target.slice->box)) {
        append_routes(*box, regions[index], index + row.sharding + member + ranks.front(), target, found);
      }
    }
  }
  if (process) std::erase_if(found, [&](const Route& route) { return !touches(route.path, *process); });
  return found;
}

std::vector<Flow> Planner::flows(std::optional<int> process, BytesByPath* traffic) const {
  struct Repeats {
    const BufferRow* row = nullptr;
    int member = 0;
    std::int64_t bytes_per_element = 0;  // Summed over the repeats.
  };
  std::map<Pattern, Repeats> patterns;
  for (const BufferRow& row : target_.tables().buffers) {
    for (int member = 0; member < std::ssize(row.tensors); ++member) {
      if (source_tensor(row.tensors[member]) == kNotCovered) continue;
      Repeats& repeats = patterns.try_emplace(pattern(row, member), Repeats{&row, member}).first->second;
      repeats.bytes_per_element += size_of(row.label.dtype);
    }
  }

  std::vector<std::map<int, std::int64_t>> bytes(source_.layout().ranks());
  for (const auto& [key, repeats] : patterns) {
    for (const Route& route : routes(*repeats.row, repeats.member, process)) {
      const std::int64_t count = element_count(route.box) * repeats.bytes_per_element;
      if (traffic != nullptr) (*traffic)[route.path] += count;
      for (const int rank : route.target_ranks) {
        if (process && route.path.sender != *process && placement_.target_process[rank] != *process) continue;
        bytes[route.source.rank][rank] += count;
      }
    }
  }
  std::vector<Flow> found;
  for (int from = 0; from < std::ssize(bytes); ++from) {
    for (const auto& [to, count] : bytes[from]) found.push_back({from, to, count});
  }
  return found;
}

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
