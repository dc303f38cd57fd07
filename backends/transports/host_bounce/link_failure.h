#pragma once

#include <string_view>

#include "interface/support/fail.h"

namespace reshard::cuda {

/// Runs part of a transfer. One that fails leaves its two ends out of step for good, which is what a PeerError says.
template <class Action>
decltype(auto) on_link(std::string_view link, Action action) {
  try {
    return action();
  } catch (const SystemError& error) {
    fail<PeerError>("a transfer through {} failed: {}", link, error.what());
  }
}

}  // namespace reshard::cuda
