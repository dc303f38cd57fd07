#include "resharder/staging.h"

#include <algorithm>

#include "interface/geometry.h"
#include "interface/group_lender.h"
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

Staging::Staging(const Schedule& schedule, std::span<Sink* const> sinks, std::span<Location> locations)
    : parcels_(schedule.steps.size()) {
  std::int64_t area_bytes = 0;
  for (const std::vector<int>& rows : std::span(schedule.steps).subspan(1)) {
    area_bytes = std::max(area_bytes, bytes_of_step(schedule, rows));
  }
  if (auto* lender = sinks.size() == 1 && area_bytes > 0 ? dynamic_cast<GroupLender*>(sinks.front()) : nullptr) {
    memory_ = lender->lend_for_groups(area_bytes);
  }
  if (memory_.empty()) {
    areas_ = area_bytes <= kMaxDoubledBytes ? 2 : 1;
    own_ = std::make_shared<const Mapping>(Mapping::anonymous(areas_ * area_bytes));
    memory_ = own_->bytes();
  }

  for (int step = 1; step < std::ssize(schedule.steps); ++step) {
    std::byte* next = memory_.data() + step % areas_ * area_bytes;
    auto sink = sinks.begin();
    for (const auto& [rank, local] : schedule.targets.ranks()) {
      Parcel parcel{*sink++, fmt::format("target rank {}", rank), {}, {}};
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

void Staging::deliver(int step) {
  for (const Parcel& parcel : parcels_[step]) {
    on_behalf_of(parcel.name, [&] { parcel.sink->take({parcel.flat, parcel.entries, own_}); });
  }
}

}  // namespace reshard
