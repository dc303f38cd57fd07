#pragma once

#include <vector>

#include <reshard/process_group.h>

namespace reshard::test {

/// A group for each of `processes` threads. Its network hands over pointers into the sender's ring, so
/// ThreadSanitizer sees every access, and a bucket that is refilled too early spoils the result.
/// They appear to be on `hosts`, if that is not empty.
[[nodiscard]] std::vector<ProcessGroup> fake_groups(int processes, const std::vector<int>& hosts);

}  // namespace reshard::test
