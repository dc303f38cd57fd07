#include "resharder/update/group_buffers.h"

#include <algorithm>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

// A group up to this size gets a second area, so that the next is assembled while a sink takes it.
constexpr std::int64_t kMaxDoubledBytes = std::int64_t{24} << 20;

std::int64_t bytes_of_step(const Schedule& schedule, std::span<const int> rows) {
  std::int64_t bytes = 0;
  for (const auto& [rank, local] : schedule.targets.ranks()) {
    for (const int row : rows) {
      if (const auto index = LocalRanks::find(local, row))
        bytes += round_up(local.local_buffers[*index].bytes(), kAlignment);
    }
  }
  return bytes;
}

}  // namespace

GroupBuffers::GroupBuffers(const Schedule& schedule, std::span<Sink* const> sinks, std::span<Location> locations,
                           Device& device)
    : device_(device), rank_groups_(schedule.steps.size()) {
  std::int64_t area_bytes = 0;
  for (const std::vector<int>& rows : std::span(schedule.steps).subspan(1)) {
    area_bytes = std::max(area_bytes, bytes_of_step(schedule, rows));
  }
  if (area_bytes > 0) find_memory(sinks, area_bytes);

  for (int step = 1; step < std::ssize(schedule.steps); ++step) {
    std::byte* next = memory_.bytes.data() + step % areas_ * area_bytes;
    auto sink = sinks.begin();
    for (const auto& [rank, local] : schedule.targets.ranks()) {
      RankGroup rank_group{*sink++, fmt::format("target rank {}", rank), local.first_number, {}, {}};
      std::byte* const start = next;
      for (const int row : schedule.steps[step]) {
        const std::optional<std::size_t> index = LocalRanks::find(local, row);
        if (!index) continue;
        const LocalBuffer& local_buffer = local.local_buffers[*index];
        const BufferLabel& label = local_buffer.row->label;
        locations[local.first_number + *index].address = next;
        rank_group.entries.push_back(
            {label.name, label.dtype, local_buffer.shard->shape, *index, ConstMemory(next, local_buffer.bytes())});
        next += round_up(local_buffer.bytes(), kAlignment);
      }
      rank_group.flat = ConstMemory(start, next - start);
      if (!rank_group.entries.empty()) rank_groups_[step].push_back(std::move(rank_group));
    }
  }
}

void GroupBuffers::find_memory(std::span<Sink* const> sinks, std::int64_t area_bytes) {
  if (sinks.size() == 1) memory_ = {sinks.front()->lend_for_groups(area_bytes), nullptr};
  areas_ = memory_.bytes.empty() && area_bytes <= kMaxDoubledBytes ? 2 : 1;
  const bool suits_gpu = memory_.bytes.empty() && std::ranges::all_of(sinks, &Sink::takes_on_device);
  if (suits_gpu) memory_ = device_.allocate(areas_ * area_bytes);
  if (memory_.bytes.empty()) memory_ = allocate_on_host(areas_ * area_bytes);
  is_on_gpu_ = device_.is_on_gpu(memory_.bytes.data());
}

void GroupBuffers::release() noexcept {
  if (!is_on_gpu_ || !memory_.owner) return;
  memory_.owner.reset();
  is_released_ = true;
}

void GroupBuffers::renew(std::span<Location> locations) {
  if (!is_released_) return;
  const Allocation allocation = device_.allocate(memory_.bytes.size());
  const auto moved = [&](ConstMemory old) {
    return allocation.bytes.subspan(old.data() - memory_.bytes.data(), old.size());
  };
  for (std::vector<RankGroup>& rank_groups : rank_groups_) {
    for (RankGroup& rank_group : rank_groups) {
      rank_group.flat = moved(rank_group.flat);
      for (TensorGroup::Entry& entry : rank_group.entries) {
        const Memory bytes = moved(entry.bytes);
        entry.bytes = bytes;
        locations[rank_group.first_number + entry.index].address = bytes.data();
      }
    }
  }
  memory_ = allocation;
  is_released_ = false;
}

Footprint GroupBuffers::footprint() const {
  return is_on_gpu_ ? Footprint{0, std::ssize(memory_.bytes)} : Footprint{std::ssize(memory_.bytes), 0};
}

void GroupBuffers::deliver(int step) {
  const std::exception_ptr failure = failure_of([&] {
    for (const RankGroup& rank_group : rank_groups_[step]) {
      with_context(rank_group.name, [&] {
        rank_group.sink->take({rank_group.flat, rank_group.entries, memory_.owner, is_on_gpu_, device_.gpu(), stream_});
      });
    }
  });
  // The sinks' reads may only be queued, even where one has thrown.
  if (!rank_groups_[step].empty()) device_.follow(stream_);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace reshard
