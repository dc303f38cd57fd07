#include "support/allocations.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<std::int64_t> count = 0;

}  // namespace

std::int64_t reshard::test::allocations() { return count.load(std::memory_order_relaxed); }

// The forms for arrays call these.

void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  // Relaxed, or it would order threads, and hide races from ThreadSanitizer.
  count.fetch_add(1, std::memory_order_relaxed);
  return std::malloc(size == 0 ? 1 : size);
}

void* operator new(std::size_t size) {
  void* memory = operator new(size, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }

void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }
