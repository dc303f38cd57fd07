#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "fuzz/targets.h"

namespace reshard::test {

[[nodiscard]] std::vector<std::string_view> conversation_targets();

/// One real process that connects over a socket to a recording of another. The input takes the place of all that was
/// recorded, or of one contribution within it. Any Error is a refusal. Null if there is no such target.
[[nodiscard]] std::unique_ptr<FuzzTarget> conversation_for(std::string_view target);

}  // namespace reshard::test
