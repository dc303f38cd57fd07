#pragma once

#include <cstdint>

namespace reshard::test {

/// How often any thread of this program has called operator new.
[[nodiscard]] std::int64_t allocations();

}  // namespace reshard::test
