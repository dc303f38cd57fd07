// These make Views of the rules that do more than rename.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "backends/models/config.h"
#include "backends/models/hub/data.h"
#include "interface/layout/view.h"

namespace reshard::hub {

/// The name of the tensor that is a rule's `hub[pattern]`, with `number` for its `#`.
using NameOf = std::function<std::string(std::size_t pattern, std::int64_t number)>;

/// The view of the tensor `rule.held[which]`, given the shapes of all of `rule.held`.
/// Throws InputError if they do not fit the steps or the config, or a step computes its result.
[[nodiscard]] View view_of_held(const Rule& rule, std::span<const Shape> shapes, std::size_t which,
                                const Config& config, const NameOf& name_of);

/// The other way round, for a rule that stacks: one expert's tensor `rule.hub[which]`, as a view of the stack.
[[nodiscard]] View view_of_expert(const Rule& rule, const Shape& shape, std::size_t which, std::string_view expert,
                                  const Config& config, std::string stack_name);

}  // namespace reshard::hub
