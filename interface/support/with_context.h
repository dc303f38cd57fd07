#pragma once

#include <exception>
#include <string_view>

#include "interface/support/fail.h"

namespace reshard {

/// This runs a call into a source or sink, and makes any failure say which. A PeerError from there is about some other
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

}  // namespace reshard
