#include "resharder/cpu/tally_sheet.h"

#include <atomic>
#include <utility>

namespace reshard {
namespace {

template <class Number>
void add_atomically(Number& sum, Number term) {
  std::atomic_ref(sum).fetch_add(term, std::memory_order_relaxed);
}

}  // namespace

void TallySheet::hand_in() {
  for (const Line& line : std::span(lines_).first(std::exchange(filled_, 0))) {
    Tally& tally = tallies_[line.tally];
    add_atomically(tally.digest.high, line.high);
    add_atomically(tally.digest.low, line.low);
    add_atomically(tally.elements, line.elements);
  }
}

}  // namespace reshard
