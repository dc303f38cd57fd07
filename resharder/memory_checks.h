#pragma once

#include <reshard/source.h>

#include "interface/fail.h"
#include "interface/layout_tables.h"

// Whether the memory that a source or sink lends is what its layout says.

namespace reshard {

inline void check_memory(ConstMemory memory, std::int64_t bytes, const Holding& holding) {
  if (std::ssize(memory) != bytes || (bytes > 0 && memory.data() == nullptr)) {
    fail("the layout gives {} {} bytes, but its memory has {}", holding.row->label.name, bytes,
         memory.data() == nullptr ? 0 : memory.size());
  }
}

inline void check_count(std::size_t given, std::size_t wanted) {
  if (given != wanted) fail("it gave memory for {} buffers, but its layout has {}", given, wanted);
}

}  // namespace reshard
