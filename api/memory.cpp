#include <algorithm>

#include <reshard/memory.h>

#include "interface/fail.h"

namespace reshard {

void MemorySink::take(const TensorGroup& group) {
  for (const TensorGroup::Entry& entry : group.entries) {
    const Memory memory = entry.index < memory_.size() ? memory_[entry.index] : Memory();
    if (memory.size() != entry.bytes.size()) {
      fail("the layout gives {} {} bytes, but its memory has {}", entry.name, entry.bytes.size(), memory.size());
    }
    std::copy(entry.bytes.begin(), entry.bytes.end(), memory.begin());
  }
}

void MemorySink::abort(Aftermath aftermath) noexcept {
  if (aftermath == Aftermath::incomplete) version_.reset();
}

}  // namespace reshard
