#include "resharder/staging.h"

#include <algorithm>

#include "interface/geometry.h"
#include "interface/group_lender.h"
#include "interface/posix.h"
#include "resharder/agreement.h"
#include "resharder/on_behalf_of.h"

namespace reshard {
namespace {

// A group up to this size gets a second area, so that the next is assembled while a sink takes it.
constexpr std::int64_t kMaxDoubledBytes = std::int64_t{24} << 20;

std::int64_t bytes_of_step(const Schedule& schedule, std::span<const int> rows) {
  std::int64_t bytes = 0;
  for (const auto& [rank, local] : schedule.targets.ranks()) {
    for (const int row : rows) {
      if (const auto index = LocalRanks::find(local, row))
        bytes += round_up(local.holdings[*index].bytes(), kAlignment);
    }
  }
  return bytes;
}

}  // namespace

Staging::Staging(const Schedule& schedule, std::span<Sink* const> sinks, std::span<Location> locations, Device& device)
    : device_(device), parcels_(schedule.steps.size()) {
  std::int64_t area_bytes = 0;
  for (const std::vector<int>& rows : std::span(schedule.steps).subspan(1)) {
    area_bytes = std::max(area_bytes, bytes_of_step(schedule, rows));
  }
  if (area_bytes > 0) find_memory(sinks, area_bytes);

  for (int step = 1; step < std::ssize(schedule.steps); ++step) {
    std::byte* next = memory_.data() + step % areas_ * area_bytes;
    auto sink = sinks.begin();
    for (const auto& [rank, local] : schedule.targets.ranks()) {
      Parcel parcel{*sink++, fmt::format("target rank {}", rank), local.first_number, {}, {}};
      std::byte* const start = next;
      for (const int row : schedule.steps[step]) {
        const std::optional<std::size_t> index = LocalRanks::find(local, row);
        if (!index) continue;
        const Holding& holding = local.holdings[*index];
        const BufferLabel& label = holding.row->label;
        locations[local.first_number + *index].address = next;
        parcel.entries.push_back(
            {label.name, label.dtype, holding.share->shape, *index, ConstMemory(next, holding.bytes())});
        next += round_up(holding.bytes(), kAlignment);
      }
      parcel.flat = ConstMemory(start, next - start);
      if (!parcel.entries.empty()) parcels_[step].push_back(std::move(parcel));
    }
  }
}

void Staging::find_memory(std::span<Sink* const> sinks, std::int64_t area_bytes) {
  if (auto* lender = sinks.size() == 1 ? dynamic_cast<GroupLender*>(sinks.front()) : nullptr) {
    memory_ = lender->lend_for_groups(area_bytes);
  }
  areas_ = memory_.empty() && area_bytes <= kMaxDoubledBytes ? 2 : 1;
  if (memory_.empty() && std::ranges::all_of(sinks, &Sink::takes_on_device)) {
    const Allocation allocation = device_.allocate(areas_ * area_bytes);
    memory_ = allocation.bytes;
    own_ = allocation.owner;
  }
  if (memory_.empty()) {
    const auto mapping = std::make_shared<const Mapping>(Mapping::anonymous(areas_ * area_bytes));
    memory_ = mapping->bytes();
    own_ = mapping;
  }
  is_on_gpu_ = device_.is_on_gpu(memory_.data());
}

void Staging::release() noexcept {
  if (!is_on_gpu_ || !own_) return;
  own_.reset();
  is_released_ = true;
}

void Staging::renew(std::span<Location> locations) {
  if (!is_released_) return;
  const Allocation allocation = device_.allocate(memory_.size());
  const auto moved = [&](ConstMemory old) { return allocation.bytes.subspan(old.data() - memory_.data(), old.size()); };
  for (std::vector<Parcel>& parcels : parcels_) {
    for (Parcel& parcel : parcels) {
      parcel.flat = moved(parcel.flat);
      for (TensorGroup::Entry& entry : parcel.entries) {
        const Memory bytes = moved(entry.bytes);
        entry.bytes = bytes;
        locations[parcel.first_number + entry.index].address = bytes.data();
      }
    }
  }
  memory_ = allocation.bytes;
  own_ = allocation.owner;
  is_released_ = false;
}

Footprint Staging::footprint() const {
  return is_on_gpu_ ? Footprint{0, std::ssize(memory_)} : Footprint{std::ssize(memory_), 0};
}

void Staging::deliver(int step) {
  const std::exception_ptr failure = Agreement::failure_of([&] {
    for (const Parcel& parcel : parcels_[step]) {
      on_behalf_of(parcel.name, [&] {
        parcel.sink->take({parcel.flat, parcel.entries, own_, is_on_gpu_, device_.gpu(), stream_});
      });
    }
  });
  // The sinks' reads may only be queued, even where one has thrown.
  if (!parcels_[step].empty()) device_.follow(stream_);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace reshard
