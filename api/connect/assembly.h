#pragma once

#include <map>
#include <string>

#include <reshard/layout.h>

#include "resharder/collective/collective.h"

namespace reshard {

/// Collective, for a side whose ranks know only what they hold themselves. `own` has a layout of one rank for each of
/// the side's ranks that this process hosts. Returns the JSON of the whole side's layout, which not all need to read.
[[nodiscard]] std::string assemble_layout(Collective& collective, const std::map<int, Layout>& own);

}  // namespace reshard
