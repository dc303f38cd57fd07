#include "backends/devices/cpu/digest_accumulator.h"

#include <atomic>
#include <utility>

namespace reshard {
namespace {

template <class Number>
void add_atomically(Number& sum, Number term) {
  std::atomic_ref(sum).fetch_add(term, std::memory_order_relaxed);
}

}  // namespace

void DigestAccumulator::flush() {
  for (const Line& line : std::span(lines_).first(std::exchange(filled_, 0))) {
    PartialDigest& partial = partials_[line.partial];
    add_atomically(partial.digest.high, line.high);
    add_atomically(partial.digest.low, line.low);
    add_atomically(partial.elements, line.elements);
  }
}

}  // namespace reshard
