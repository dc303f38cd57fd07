// This decides which readers pass a bucket on, so that it enters each host once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "resharder/plan/planner.h"

namespace reshard {

/// Where a reader may pass a bucket on to. The sender serves the rest.
enum class Relays : std::uint8_t { nowhere, within_hosts, anywhere };

/// How a bucket travels along `path`, given each process's `host`. It enters a host once, at one reader, who hands it
/// to the others there and to the next host. So no link carries it twice, however many read it. Each process sends in
/// at most one of the hops, and the first hop is the sender's.
[[nodiscard]] std::vector<Path> hops_of(const Path& path, std::span<const int> host, Relays relays = Relays::anywhere);

}  // namespace reshard
