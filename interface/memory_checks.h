#pragma once

#include <reshard/source.h>

#include "interface/layout/tables.h"
#include "interface/support/fail.h"

// Whether the memory that a source or sink lends is what its layout says.

namespace reshard {

inline void check_memory(ConstMemory memory, std::int64_t bytes, std::string_view name) {
  if (const std::int64_t given = memory.data() == nullptr ? 0 : std::ssize(memory); given != bytes) {
    fail("the layout gives {} {} bytes, but its memory has {}", name, bytes, given);
  }
}

inline void check_count(std::size_t given, std::size_t wanted) {
  if (given != wanted) fail("it gave memory for {} buffers, but its layout has {}", given, wanted);
}

template <class Endpoint>
void check_unchanged(const Endpoint& endpoint, const Layout& layout, int rank) {
  if (endpoint.layout() != layout || endpoint.rank() != rank) fail("its layout or rank has changed since it connected");
}

}  // namespace reshard
