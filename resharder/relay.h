#pragma once

#include <span>
#include <vector>

#include "resharder/planner.h"

namespace reshard {

/// How a bucket travels along `path`, given each process's `host`. It enters a host once, at one reader, who hands it
/// to the others there and to the next host. So no link carries it twice, however many read it. Each process sends in
/// at most one of the hops, and the first hop is the sender's.
[[nodiscard]] std::vector<Path> hops_of(const Path& path, std::span<const int> host);

}  // namespace reshard
