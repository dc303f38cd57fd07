#pragma once

#include <cstdint>
#include <span>

#include <reshard/layout.h>

// Makes a side's layout out of layouts of one rank each. Most ranks list the same buffers and tensors, and differ only
// in their few cuts. So the long lists, a rank's outline, need to be sent and read just once for all that share them.

namespace reshard {

/// Equal for layouts that differ in nothing but the shares of their cuts.
[[nodiscard]] std::uint64_t outline_digest(const Layout& layout);

/// `layout` with its cuts, but no buffers.
[[nodiscard]] Layout without_outline(const Layout& layout);

struct OwnLayout {
  Layout outline;  ///< The layout of any rank with this rank's outline.
  Layout cuts;     ///< This rank's layout, with or without its outline.
};

/// The layout in which rank r holds what the only rank of `ranks[r]` does.
[[nodiscard]] Layout join_ranks(std::span<const OwnLayout> ranks);

}  // namespace reshard
