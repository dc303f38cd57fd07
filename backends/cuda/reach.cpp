#include "backends/cuda/reach.h"

#include <algorithm>
#include <cstring>

#include <sys/uio.h>
#include <unistd.h>

#include "backends/cuda/tables.h"
#include "interface/fail.h"

namespace reshard::cuda {
namespace {

/// An engine that sleeps keeps its weights' addresses, with nothing behind them. Where a sandbox forbids the call that
/// tells, the memory gets the benefit of the doubt.
bool is_unmapped(std::byte* address) {
  std::byte first{};
  const iovec into{&first, 1};
  const iovec from{address, 1};
  return ::process_vm_readv(::getpid(), &into, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

}  // namespace

Reach::Reach(const Gpu& gpu, std::size_t buffers)
    : gpu_(gpu), addresses_(gpu, buffers * sizeof(Address)), missed_(buffers) {}

void Reach::bind(const Binding& binding, Stream stream) {
  // Neighbours mostly share an allocation, and then cost no call. Nothing is kept for the next update, by when the same
  // address may mean something else.
  Region region;
  misses_any_ = false;
  for (std::size_t number = 0; number < missed_.size(); ++number) {
    const Location& location = binding.buffers[number];
    const auto bytes = static_cast<std::size_t>(binding.sizes[number]);
    bool missed = location.source != nullptr;
    if (location.address != nullptr && bytes > 0) {
      if (!region.holds(location.address, bytes)) region = gpu_.region_of(location.address);
      missed = region.kind == Region::Kind::unknown ||
               (region.kind == Region::Kind::pinned && !region.holds(location.address, bytes));
      if (region.kind == Region::Kind::device && region.ordinal != gpu_.facts().ordinal) {
        fail("{} is on GPU {}, but the connection is on GPU {}", binding.name_of(number), region.ordinal,
             gpu_.facts().ordinal);
      }
      if (missed && is_unmapped(location.address)) {
        fail("{} has no memory behind its address: it has been freed, or its engine is asleep", binding.name_of(number));
      }
    }
    missed_[number] = missed;
    misses_any_ |= missed;
    const Address address = address_of(location.address);
    std::memcpy(&addresses_.host()[number * sizeof(address)], &address, sizeof(address));
  }
  gpu_.copy(addresses_.device().data(), addresses_.host(), stream);
}

bool Reach::covers(std::span<const Copy> copies) const {
  return !misses_any_ || std::ranges::none_of(copies, [&](const Copy& copy) { return misses(copy.from) || misses(copy.to); });
}

}  // namespace reshard::cuda
