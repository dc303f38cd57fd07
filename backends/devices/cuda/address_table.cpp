#include "backends/devices/cuda/address_table.h"

#include <algorithm>
#include <utility>

#include <sys/uio.h>
#include <unistd.h>

#include "interface/support/fail.h"

namespace reshard::cuda {
namespace {

/// An engine that sleeps keeps its weights' addresses, with nothing behind them. Where a sandbox forbids the call that
/// tells, the memory counts as mapped.
bool is_unmapped(const std::byte* address) {
  std::byte first{};
  const iovec into{&first, 1};
  const iovec from{const_cast<std::byte*>(address), 1};
  return ::process_vm_readv(::getpid(), &into, 1, &from, 1, 0) < 0 && errno == EFAULT;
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
    : gpu_(gpu), addresses_(gpu, buffers * sizeof(Address)), missed_(buffers), is_on_gpu_(buffers) {
  std::ranges::fill(addresses_.host.bytes, std::byte{0});
}

bool AddressTable::bind(const Binding& binding, FormulaTable* formulas, Stream stream) {
  // Neighbours mostly share an allocation, and then cost no call. No region is kept for the next update, by when the
  // same address may mean something else.
  Region within_reach;
  computes_any_ = false;
  if (std::exchange(misses_any_, false)) missed_.assign(missed_.size(), false);
  Address* const addresses = host_addresses();
  for (std::size_t number = 0; number < binding.buffers.size(); ++number) {
    const Location& location = binding.buffers[number];
    const auto bytes = static_cast<std::size_t>(binding.sizes[number]);
    Address address = address_of(location.address);
    if (const ComputedBuffer* computed = location.computed) {
      const Address input = is_on_gpu_[computed->input] ? addresses[computed->input] : 0;
      formulas->set_input(*computed, input);
      if (input != 0) address = kMade + formulas->list_of(*computed);
    }
    if (std::exchange(addresses[number], address) != address) is_uploaded_ = false;
    computes_any_ |= is_made(address);
    if (is_made(address) || bytes == 0) continue;
    if (location.address != nullptr && !within_reach.holds(location.address, bytes)) {
      within_reach = look_up(binding, number);
    }
    const Region::Kind kind = location.address == nullptr ? Region::Kind::unknown : within_reach.kind;
    is_on_gpu_[number] = kind == Region::Kind::device || kind == Region::Kind::managed;
    if (kind == Region::Kind::unknown && (location.address != nullptr || location.is_produced_on_demand())) {
      missed_[number] = misses_any_ = true;
    }
  }
  if (!is_uploaded_) gpu_.copy(addresses_.device.bytes.data(), addresses_.host.bytes, stream);
  return !std::exchange(is_uploaded_, true);
}

Region AddressTable::look_up(const Binding& binding, std::size_t number) const {
  std::byte* const address = binding.buffers[number].address;
  const Region region = usable_region_of(gpu_, address, [&] { return binding.name_of(number); });
  const bool is_partly_pinned = region.kind == Region::Kind::pinned && !region.holds(address, binding.sizes[number]);
  return region.kind == Region::Kind::unknown || is_partly_pinned ? Region() : region;
}

bool AddressTable::covers(std::span<const Copy> copies) const {
  return !misses_any_ ||
         std::ranges::none_of(copies, [&](const Copy& copy) { return misses(copy.from) || misses(copy.to); });
}

void AddressTable::launch(std::span<const Copy> copies, const Launch& launch, Stream stream) const {
  const auto is_computed = [&](const Copy& copy) { return copy.from.buffer >= 0 && computes(copy.from.buffer); };
  if (!std::ranges::all_of(copies, is_computed)) gpu_.launch(launch, stream);
  if (computes_any_ && std::ranges::any_of(copies, is_computed)) gpu_.launch(FormulaLaunch{launch}, stream);
}

}  // namespace reshard::cuda
