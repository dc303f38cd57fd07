#pragma once

#include <string>

#if RESHARD_CATCH_VERSION >= 3
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <reshard/error.h>

namespace reshard::test {

/// Matches a message that holds `text`.
inline auto mentions(const std::string& text) {
#if RESHARD_CATCH_VERSION >= 3
  return Catch::Matchers::ContainsSubstring(text);
#else
  return Catch::Matchers::Contains(text);
#endif
}

/// The message of the `Kind` that `action` throws. An error of another kind fails the test.
template <class Kind = InputError, class Action>
std::string message_of(Action action) {
  try {
    static_cast<void>(action());
  } catch (const Kind& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace reshard::test
