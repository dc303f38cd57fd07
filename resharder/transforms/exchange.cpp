#include "resharder/transforms/exchange.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace reshard {
namespace {

// A trainer receives nothing else, so this bounds the memory that it sets aside for incoming buckets.
constexpr std::int64_t kMaxExchangeBucketBytes = std::int64_t{256} << 10;

}  // namespace

Schedule Exchange::schedule(int of_process, ScheduleOptions options, std::int32_t workspace) const {
  std::vector<std::string> names;
  for (const Tensor& tensor : target.tensors()) names.push_back(tensor.name);
  options.bucket_bytes = std::min(options.bucket_bytes, kMaxExchangeBucketBytes);
  options.delta = false;
  options.frozen = {};
  options.is_exchange = true;
  Schedule schedule = make_schedule(Planner(source, target, placement, std::move(names)), of_process, options);
  if (of_process != process) return schedule;

  const auto renumber = [&](Task& task) {
    for (Copy& copy : task.copies) {
      for (Copy::End* end : {&copy.from, &copy.to}) {
        if (end->buffer == Copy::kBucket) continue;
        const Place& place = places.at(end->buffer);
        end->buffer = place.source.value_or(workspace);
        end->offset += place.offset;
      }
    }
  };
  for (Pass& pass : schedule.passes) {
    std::ranges::for_each(pass.local, renumber);
    std::ranges::for_each(pass.outgoing, renumber, &Bucket::task);
    std::ranges::for_each(pass.incoming, renumber, &Bucket::task);
  }
  return schedule;
}

ExchangeBuilder::ExchangeBuilder(const SourceRanks& source, WorkspaceAllocator& workspace)
    : source_(source), workspace_(workspace), target_(std::ssize(source.placement.host)) {}

ExchangeBuilder::Fetched ExchangeBuilder::fetch(int matrix, const Tensor& tensor, DType dtype, const BoxMap& boxes) {
  const auto [entry, is_new] = needs_.try_emplace({source_.index.form_of(matrix), boxes.name, tensor.shape});
  if (is_new) entry->second = needs_of(matrix, tensor.shape, boxes);
  const Needs& needs = entry->second;
  target_.add_buffer({tensor.name, dtype}, needs.sharding, std::span(&tensor, 1));
  const std::int64_t first = workspace_.reserve(needs.elements, dtype);
  fetched_.push_back({first});
  return [&needs, first, dtype, boxes](const Box& box) {
    return first + needs.offsets.at(boxes.apply(box)) * size_of(dtype);
  };
}

ExchangeBuilder::Needs ExchangeBuilder::needs_of(int matrix, const Shape& shape, const BoxMap& boxes) {
  std::vector<std::set<Box>> by_process(source_.placement.host.size());
  for (const TensorIndex::Region& region : source_.index.regions_of(matrix)) {
    const Box box = boxes.apply(region.box);
    for (const TensorIndex::Replica& replica : region.replicas) {
      by_process[source_.placement.source_process[replica.rank]].insert(box);
    }
  }
  Needs needs;
  Sharding sharding{{shape}, {}};
  for (int process = 0; process < std::ssize(by_process); ++process) {
    Shard& shard = sharding.shards.emplace_back(Shard{{process}, {0}, {}});
    for (const Box& box : by_process[process]) {
      const std::int64_t offset = append_box(shard, box);
      if (process == source_.process) needs.offsets.emplace(box, offset);
    }
  }
  needs.elements = sharding.shards[source_.process].shape[0];
  needs.sharding = target_.add_sharding(std::move(sharding));
  return needs;
}

Exchange ExchangeBuilder::build(Layout source, std::vector<Exchange::Place> places) && {
  places.insert(places.end(), fetched_.begin(), fetched_.end());
  RankPlacement placement = source_.placement;
  placement.target_process.resize(placement.host.size());
  std::iota(placement.target_process.begin(), placement.target_process.end(), 0);
  return {std::move(source), std::move(target_).build(), std::move(places), std::move(placement), source_.process};
}

}  // namespace reshard
