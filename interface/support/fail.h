// These functions throw reshard's errors, with formatted messages.
#pragma once

#include <cerrno>
#include <exception>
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

/// Whether the process has run out of memory or descriptors, which is no fault of its input.
[[nodiscard]] bool is_exhaustion(std::error_code cause);

/// What `cause` says and, if something has run out, the remedy.
[[nodiscard]] std::string explain(std::error_code cause);
/// Likewise for what the standard library throws, whose own texts are such as "std::bad_alloc".
[[nodiscard]] std::string explain(const std::exception& error);

/// In a handler: throws the same again, but what the standard library has thrown for a shortage as a SystemError.
[[noreturn]] void rethrow_explained();

/// Throws `Kind` with a formatted message, followed by the `cause`. Exhaustion is always a SystemError.
template <class Kind = SystemError, class... Args>
[[noreturn]] void fail_with(std::error_code cause, fmt::format_string<Args...> format, Args&&... args) {
  const std::string message = fmt::format(format, std::forward<Args>(args)...) + ": " + explain(cause);
  if (is_exhaustion(cause)) throw SystemError(message);
  throw Kind(message);
}

/// The same, with `errno` as the cause.
template <class Kind = SystemError, class... Args>
[[noreturn]] void fail_with_errno(fmt::format_string<Args...> format, Args&&... args) {
  fail_with<Kind>({errno, std::generic_category()}, format, std::forward<Args>(args)...);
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

/// Runs a call into a source or sink, and makes any failure say which. A PeerError from there is about some other
/// group, so it becomes a SystemError and leaves ours usable.
template <class Action>
void with_context(std::string_view name, Action action) {
  try {
    action();
  } catch (const InputError& error) {
    fail("{}: {}", name, error.what());
  } catch (const std::exception& error) {
    fail<SystemError>("{}: {}", name, explain(error));
  }
}

/// What `action` throws, or null.
template <class Action>
[[nodiscard]] std::exception_ptr failure_of(Action&& action) noexcept {
  try {
    action();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

/// The message of the SystemError that `action` throws, or nothing.
template <class Action>
[[nodiscard]] std::string system_error_of(Action action) {
  try {
    action();
  } catch (const SystemError& error) {
    return error.what();
  }
  return {};
}

}  // namespace reshard
