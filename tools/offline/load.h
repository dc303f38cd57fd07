#pragma once

#include <span>

#include <reshard/sink.h>

#include "api/stored_model.h"

namespace reshard {

/// Fills `sinks`, which are some ranks of one layout in ascending order, from `model`.
/// Unlike a Connection, it needs no host for the other ranks.
void load(const StoredModel& model, std::span<Sink* const> sinks);

}  // namespace reshard
