#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "interface/layout/tables.h"

// This makes a side's layout out of layouts of one rank each. Most ranks list the same buffers and tensors, and differ
// only in their few shardings. So the long lists, a rank's buffer list, need to be sent and read just once for all that
// share them.

namespace reshard {

/// Equal for layouts that differ in nothing but the shards of their shardings.
[[nodiscard]] std::uint64_t buffer_list_digest(const Layout& layout);

/// The buffers of `layout` on so many `ranks`, after `change` has been given each sharding.
[[nodiscard]] Layout with_shardings(const Layout& layout, std::int64_t ranks,
                                    const std::function<void(Sharding&)>& change);

/// `layout` with its shardings, but no buffers.
[[nodiscard]] Layout without_buffer_list(const Layout& layout);

struct OwnLayout {
  Layout buffer_list;  ///< The layout of any rank with this rank's buffer list.
  Layout shardings;    ///< This rank's layout, with or without its buffer list.
};

/// The layout in which rank r holds what the only rank of `ranks[r]` does.
[[nodiscard]] Layout join_ranks(std::span<const OwnLayout> ranks);

}  // namespace reshard
