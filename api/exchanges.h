#pragma once

#include <reshard/connection.h>

#include "api/rendezvous.h"
#include "transforms/pipeline.h"

namespace reshard {

/// Collective. Gives each exchange of `pipeline` a connection of its own. `options` and `roster` are the update's.
void connect_exchanges(transforms::Pipeline& pipeline, const ProcessGroup& group, const Options& options,
                       const Roster& roster);

}  // namespace reshard
