#pragma once

#include <deque>
#include <functional>
#include <string>

#include <reshard/process_group.h>

#include "support/shards.h"

namespace reshard::test {

/// Sees what one process sends. Each function may change it, and returns whether it is to be delivered.
/// It must outlive every process of the group.
struct Tampering {
  std::function<bool(std::string& message)> on_message = [](std::string&) { return true; };
  /// A bucket's first 64 bytes are its header.
  std::function<bool(Memory bucket)> on_bucket = [](Memory) { return true; };
  std::deque<Bytes> buckets = {};  ///< The copies that are delivered.
};

/// `group`, which is one of fake_groups(), with `tampering` on its way out. Only its network carries such buckets.
[[nodiscard]] ProcessGroup tampered_with(const ProcessGroup& group, Tampering& tampering);

}  // namespace reshard::test
