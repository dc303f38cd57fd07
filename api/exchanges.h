#pragma once

#include <reshard/connection.h>

#include "api/connect/bootstrap.h"
#include "resharder/transforms/pipeline.h"

namespace reshard {

/// Collective. Gives each exchange of `pipeline` a connection of its own. `options` and `topology` are the update's.
void connect_exchanges(transforms::Pipeline& pipeline, const ProcessGroup& group, const Options& options,
                       const Topology& topology);

}  // namespace reshard
