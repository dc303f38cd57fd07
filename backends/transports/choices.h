#pragma once

#include <reshard/options.h>

#include "resharder/plan/planner.h"

// What the transports decide before an update is planned. It is the same on every process. `gpus` has the UUID of each
// process's, or nothing.

namespace reshard {

[[nodiscard]] std::string_view name_of(TransportChoice choice);

/// Throws InputError for options that no transport can serve.
void check_transport_options(const Options& options);

/// Throws InputError if the options are out of range, or ask for a transport that cannot be had.
[[nodiscard]] std::int64_t choose_bucket_bytes(const Options& options, const Layout& target,
                                               const RankPlacement& placement, std::span<const std::string> gpus = {});

[[nodiscard]] Relays choose_relays(const Options& options, std::vector<std::string> gpus);

}  // namespace reshard
