#include "interface/support/json.h"

#include <algorithm>
#include <limits>
#include <string>

namespace reshard {
namespace {

/// Bounds the nesting, since copying and printing a value recurse, and replaces Python's non-numbers.
std::string standardize(std::string_view text, NonFinite non_finite) {
  std::string standard;
  standard.reserve(text.size());
  int depth = 0;
  bool quoted = false;
  while (!text.empty()) {
    const char letter = text.front();
    std::size_t length = quoted && letter == '\\' ? 2 : 1;
    if (letter == '"') quoted = !quoted;
    if (!quoted) {
      if (letter == ']' || letter == '}') --depth;
      if ((letter == '[' || letter == '{') && ++depth > kMaxJsonDepth) {
        fail("JSON is nested more than {} levels deep", kMaxJsonDepth);
      }
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (text.starts_with(word)) length = word.size();
      }
    }
    if (quoted || length == 1) {
      standard += text.substr(0, length);
    } else {
      standard +=
          non_finite == NonFinite::null ? "null" : fmt::format(R"({{"__float__":"{}"}})", text.substr(0, length));
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return standard;
}

std::string excerpt(const Json& value) { return value.dump(-1, ' ', true).substr(0, 60); }

}  // namespace

Json parse_json(std::string_view text, NonFinite non_finite) {
  return reading_json([&] { return Json::parse(standardize(text, non_finite)); });
}

Json parse_json_member(std::string_view text, std::string_view key) {
  bool is_within = false;
  const auto keeps = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth == 1 && event == Json::parse_event_t::key) is_within = value.get_ref<const std::string&>() == key;
    return depth == 0 || is_within;
  };
  return reading_json([&] { return Json::parse(standardize(text, NonFinite::null), keeps); });
}

std::int64_t as_integer(const Json& value) {
  const bool too_large = value.is_number_unsigned() &&
                         value.get<std::uint64_t>() > std::uint64_t{std::numeric_limits<std::int64_t>::max()};
  if (!value.is_number_integer() || too_large) fail("expected a whole number, not {}", excerpt(value));
  return value.get<std::int64_t>();
}

std::vector<std::int64_t> as_integers(const Json& value) {
  if (!value.is_array()) fail("expected a list of whole numbers, not {}", excerpt(value));
  std::vector<std::int64_t> numbers(value.size());
  std::transform(value.begin(), value.end(), numbers.begin(), as_integer);
  return numbers;
}

}  // namespace reshard
