// These read JSON that may be malformed, and throw InputError if it is.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "interface/support/fail.h"

namespace reshard {

using Json = nlohmann::json;

constexpr int kMaxJsonDepth = 64;

/// What becomes of the NaN and Infinity that Python writes: null, or transformers 5's {"__float__": "NaN"}.
enum class NonFinite : std::uint8_t { null, tagged };

/// Throws InputError for any other flaw, or for nesting deeper than kMaxJsonDepth.
[[nodiscard]] Json parse_json(std::string_view text, NonFinite non_finite = NonFinite::null);

/// The same for a large object, of which it keeps only the member `key`.
[[nodiscard]] Json parse_json_member(std::string_view text, std::string_view key);

/// On one line. What is not UTF-8, as in a library's error, is replaced.
[[nodiscard]] inline std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Unlike Json::get, these refuse fractions and overflow rather than rounding. They throw InputError.
[[nodiscard]] std::int64_t as_integer(const Json& value);
[[nodiscard]] std::vector<std::int64_t> as_integers(const Json& value);

/// Runs `read`, and turns the library's complaints about missing or mistyped fields into InputError.
template <class Read>
decltype(auto) reading_json(Read&& read) {
  try {
    return std::forward<Read>(read)();
  } catch (const Json::exception& error) {
    const std::string_view text = error.what();
    fail("{}", text.substr(text.find("] ") + 2));
  }
}

}  // namespace reshard
