#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include <reshard/error.h>

namespace reshard {

/// Throws `Kind` with a formatted message.
template <class Kind = InputError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Kind(fmt::format(format, std::forward<Args>(args)...));
}

/// Throws `Kind` with a formatted message, followed by what `errno` says.
template <class Kind = SystemError, class... Args>
[[noreturn]] void fail_with_errno(fmt::format_string<Args...> format, Args&&... args) {
  const std::string cause = std::generic_category().message(errno);
  fail<Kind>("{}: {}", fmt::format(format, std::forward<Args>(args)...), cause);
}

/// Runs `action`, and puts "`place`: " in front of any InputError that it throws.
template <class Action>
decltype(auto) within(std::string_view place, Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const InputError& error) {
    fail("{}: {}", place, error.what());
  }
}

}  // namespace reshard
