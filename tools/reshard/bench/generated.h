#pragma once

#include "bench/rank_buffers.h"

// These make weights whose values follow from their tensor's name and their place in it, so that any rank can make
// or check its own without the others. This code uses neither the planner nor its kernels.

namespace reshard::cli {

void generate(const RankBuffers& rank);

/// Changes about `share` of the weights, as an optimizer's step would. Doing so again changes them back.
void toggle_some(const RankBuffers& rank, double share);

/// Throws SystemError unless `rank` holds the generated weights of a trainer whose layout is `source`,
/// rounded or quantised to its own types, and zeros as padding.
void check_generated(const RankBuffers& rank, const Layout& source, bool power_of_two_scales);

}  // namespace reshard::cli
