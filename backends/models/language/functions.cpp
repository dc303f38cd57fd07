#include "backends/models/language/functions.h"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/format.h>

#include "backends/models/language/scope.h"
#include "interface/support/fail.h"

namespace reshard::language {
namespace {

constexpr std::size_t kMostArguments = 64;

Shape sizes_in(const Value& list) {
  Shape sizes;
  for (const Value& item : list.list()) sizes.push_back(item.size());
  return sizes;
}

/// If all are null, the first, so that an error names the usual key.
Value first(const Arguments& given) {
  const auto found = std::ranges::find_if_not(given.values, &Value::is_null);
  return found == given.values.end() ? given.values.front() : *found;
}

Value length(const Arguments& given) {
  const Value& sequence = given.values[0];
  return Value(sequence.is_text() ? std::ssize(sequence.text()) : std::ssize(sequence.list()));
}

Value occurrences(const Arguments& given) {
  const Value::List items = given.values[0].items();
  given.scope.take_steps(std::ssize(items));
  return Value(std::count(items.begin(), items.end(), given.values[1]));
}

Value least(const Arguments& given) { return std::ranges::min(given.values, {}, &Value::number); }

Value greatest(const Arguments& given) { return std::ranges::max(given.values, {}, &Value::number); }

Value stored(const Arguments& given) { return Value(given.scope.is_stored(given.values[0].text())); }

Value join(const Arguments& given) {
  std::vector<View> views;
  for (const Value& value : given.values) views.push_back(given.scope.view_of(value));
  return Value(View::concat(views, given.axis, given.groups));
}

Value split(const Arguments& given) {
  const View whole = given.scope.view_of(given.values[0]);
  Shape sizes = sizes_in(given.values[1]);
  const bool alternates = given.groups > 1 && std::ranges::count(sizes, 1) == std::ssize(sizes) &&
                          given.axis < whole.shape().size() &&
                          whole.shape()[given.axis] == given.groups * std::ssize(sizes);
  Value::List parts;
  if (alternates) {
    // Groups would take a piece for each index.
    for (std::int64_t part = 0; part < std::ssize(sizes); ++part) {
      parts.emplace_back(whole.every(given.axis, std::ssize(sizes), part));
    }
  } else {
    for (std::int64_t& size : sizes) size *= given.groups;
    for (View& part : whole.split(given.axis, sizes, given.groups)) parts.emplace_back(std::move(part));
  }
  return Value(std::move(parts));
}

Value selected(const Arguments& given) {
  return Value(given.scope.view_of(given.values[0]).select(0, given.values[1].size(0)));
}

Value transposed(const Arguments& given) {
  const View view = given.scope.view_of(given.values[0]);
  const std::size_t axes = view.shape().size();
  if (axes < 2) fail("transpose takes at least 2 axes, and this has {}", axes);
  return Value(view.transpose(axes - 2, axes - 1));
}

Value added(const Arguments& given) {
  return Value(given.scope.view_of(given.values[0]).with_addend(-static_cast<float>(given.values[1].number())));
}

Value padding(const Arguments& given) { return Value(View::padding(sizes_in(given.values[0]))); }

constexpr std::array kFunctions{
    Function{"first", 1, kMostArguments, first},
    Function{"len", 1, 1, length},
    Function{"count", 2, 2, occurrences},
    Function{"min", 2, kMostArguments, least},
    Function{"max", 2, kMostArguments, greatest},
    Function{"stored", 1, 1, stored},
    Function{"join", 1, kMostArguments, join, true},
    Function{"split", 2, 2, split, true},
    Function{"select", 2, 2, selected},
    Function{"transpose", 1, 1, transposed},
    Function{"add", 2, 2, added},
    Function{"padding", 1, 1, padding},
};

}  // namespace

const Function& function_for(std::string_view name, std::span<const Node> arguments) {
  const auto* function = std::ranges::find(kFunctions, name, &Function::name);
  if (function == kFunctions.end()) {
    std::vector<std::string_view> names(kFunctions.size());
    std::ranges::transform(kFunctions, names.begin(), &Function::name);
    fail("there is no function '{}'; the functions are {}", name, fmt::join(names, ", "));
  }
  std::size_t count = 0;
  for (const Node& argument : arguments) {
    if (argument.kind != Node::Kind::keyword) {
      ++count;
    } else if (!function->takes_keywords || (argument.name != "axis" && argument.name != "groups")) {
      fail("{} takes no '{}='; only join and split take any, which are axis and groups", name, argument.name);
    }
  }
  if (count < function->fewest) fail("{} takes at least {} arguments, not {}", name, function->fewest, count);
  if (count > function->most) fail("{} takes at most {} arguments, not {}", name, function->most, count);
  return *function;
}

}  // namespace reshard::language
