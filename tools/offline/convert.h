// This writes a checkpoint in another layout, by an update within one process.
#pragma once

#include <cstdint>
#include <functional>

#include "tools/offline/output.h"

namespace reshard {

/// Is told how many of the bytes have been written. It may throw to stop the work.
using ProgressCallback = std::function<void(std::int64_t done, std::int64_t total)>;

/// Writes `model` as `target`, which `spec` made for it, in a few MiB of memory whatever its size.
/// On any failure the destination is left as it was.
void convert(const StoredModel& model, const LayoutSpec& spec, const Layout& target, const Destination& destination,
             bool power_of_two_scales, const ProgressCallback& progress);

}  // namespace reshard
