#include "backends/devices/cuda/address_table.h"

#include <algorithm>
#include <utility>

#include <sys/uio.h>
#include <unistd.h>

#include "backends/devices/cuda/tables.h"
#include "interface/support/fail.h"

namespace reshard::cuda {
namespace {

/// An engine that sleeps keeps its weights' addresses, with nothing behind them. Where a sandbox forbids the call that
/// tells, the memory gets the benefit of the doubt.
bool is_unmapped(const std::byte* address) {
  std::byte first{};
  const iovec into{&first, 1};
  const iovec from{const_cast<std::byte*>(address), 1};
  return ::process_vm_readv(::getpid(), &into, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

/// What the kernels are given for a buffer.
Address address_for(const Location& location) {
  const PlacedFormula* formulas =
      location.source == nullptr ? nullptr : location.source->formulas_on_gpu(location.index);
  return formulas == nullptr ? address_of(location.address) : kMade + address_of(formulas);
}

}  // namespace

Region usable_region_of(const Gpu& gpu, const std::byte* address, const std::function<std::string()>& name) {
  const Region region = gpu.region_of(address);
  if (region.kind == Region::Kind::device && region.ordinal != gpu.facts().ordinal) {
    fail("{} is on GPU {}, but the connection is on GPU {}", name(), region.ordinal, gpu.facts().ordinal);
  }
  if (region.kind == Region::Kind::unknown && is_unmapped(address)) {
    fail("{} has no memory behind its address: it has been freed, or its engine is asleep", name());
  }
  return region;
}

AddressTable::AddressTable(const Gpu& gpu, std::size_t buffers)
    : gpu_(gpu), addresses_(gpu, buffers * sizeof(Address)), missed_(buffers) {
  std::ranges::fill(addresses_.host(), std::byte{0});
}

bool AddressTable::bind(const Binding& binding, Stream stream) {
  // Neighbours mostly share an allocation, and then cost no call. No region is kept for the next update, by when the
  // same address may mean something else.
  Region within_reach;
  makes_any_ = false;
  if (std::exchange(misses_any_, false)) missed_.assign(missed_.size(), false);
  const std::span addresses(reinterpret_cast<Address*>(addresses_.host().data()), missed_.size());
  for (std::size_t number = 0; number < addresses.size(); ++number) {
    const Location& location = binding.buffers[number];
    const auto bytes = static_cast<std::size_t>(binding.sizes[number]);
    const Address address = address_for(location);
    if (std::exchange(addresses[number], address) != address) is_uploaded_ = false;
    makes_any_ |= is_made(address);
    if (is_made(address) || within_reach.holds(location.address, bytes) || bytes == 0) continue;
    if (const std::optional<Region> region = location.address == nullptr ? std::nullopt : look_up(binding, number)) {
      within_reach = *region;
    } else if (location.address != nullptr || location.source != nullptr) {
      missed_[number] = misses_any_ = true;
    }
  }
  if (!is_uploaded_) gpu_.copy(addresses_.device().data(), addresses_.host(), stream);
  return !std::exchange(is_uploaded_, true);
}

std::optional<Region> AddressTable::look_up(const Binding& binding, std::size_t number) const {
  std::byte* const address = binding.buffers[number].address;
  const Region region = usable_region_of(gpu_, address, [&] { return binding.name_of(number); });
  const bool is_partly_pinned = region.kind == Region::Kind::pinned && !region.holds(address, binding.sizes[number]);
  return region.kind == Region::Kind::unknown || is_partly_pinned ? std::nullopt : std::optional(region);
}

bool AddressTable::covers(std::span<const Copy> copies) const {
  return !misses_any_ ||
         std::ranges::none_of(copies, [&](const Copy& copy) { return misses(copy.from) || misses(copy.to); });
}

void AddressTable::launch(std::span<const Copy> copies, const Launch& launch, Stream stream) const {
  const auto* addresses = reinterpret_cast<const Address*>(addresses_.host().data());
  const auto is_making = [&](const Copy& copy) {
    return copy.from.buffer >= 0 && is_made(addresses[copy.from.buffer]);
  };
  if (!std::ranges::all_of(copies, is_making)) gpu_.launch(launch, stream);
  if (makes_any_ && std::ranges::any_of(copies, is_making)) gpu_.launch(FormulaLaunch{launch}, stream);
}

}  // namespace reshard::cuda
