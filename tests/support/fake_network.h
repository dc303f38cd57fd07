#pragma once

#include <vector>

#include <reshard/process_group.h>

namespace reshard::test {

/// A group for each of `processes` threads. Its network hands over pointers into the sender's ring, so
/// ThreadSanitizer sees every access, and a bucket that is refilled too early spoils the result.
/// With `two_hosts`, the last one appears to be on a host of its own.
[[nodiscard]] std::vector<ProcessGroup> fake_groups(int processes, bool two_hosts);

}  // namespace reshard::test
