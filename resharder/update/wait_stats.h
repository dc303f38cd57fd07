#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "interface/support/deadline.h"

namespace reshard {

/// How one process fared in an update, or, added up, the extremes of all. The one that waited least is the one that
/// the others waited for. No clocks are compared, so it holds between hosts.
struct WaitStats {
  std::int64_t least_wait = 0;  ///< In nanoseconds, as are the others.
  std::int64_t slowest = 0;     ///< The process with the least.
  std::int64_t longest_wait = 0;
  std::int64_t pause = 0;

  [[nodiscard]] static WaitStats of(int process, Clock::duration waited, Clock::duration paused) {
    const std::int64_t wait = std::chrono::nanoseconds(waited).count();
    return {wait, process, wait, std::chrono::nanoseconds(paused).count()};
  }

  WaitStats& operator+=(const WaitStats& other) {
    if (other.least_wait < least_wait) std::tie(least_wait, slowest) = std::tie(other.least_wait, other.slowest);
    longest_wait = std::max(longest_wait, other.longest_wait);
    pause = std::max(pause, other.pause);
    return *this;
  }

  [[nodiscard]] Seconds lag() const { return seconds(longest_wait) - seconds(least_wait); }
  [[nodiscard]] static Seconds seconds(std::int64_t count) { return std::chrono::nanoseconds(count); }
};

}  // namespace reshard
