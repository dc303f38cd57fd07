// These are the functions that expressions can call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "backends/models/language/expression.h"
#include "backends/models/language/value.h"

namespace reshard::language {

class Scope;

struct Arguments {
  const Scope& scope;
  Value::List values = {};
  std::size_t axis = 0;
  std::int64_t groups = 1;
};

struct Function {
  std::string_view name;
  std::size_t fewest;  ///< Arguments.
  std::size_t most;
  Value (*call)(const Arguments&);
  bool takes_keywords = false;  ///< `axis` and `groups`.
};

/// Throws InputError if there is none of this name, or if it does not take these arguments.
[[nodiscard]] const Function& function_for(std::string_view name, std::span<const Node> arguments);

}  // namespace reshard::language
