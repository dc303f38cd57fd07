// These are the deadlines and the polling loops that every wait uses.
#pragma once

#include <chrono>
#include <thread>

#include "interface/support/fail.h"

namespace reshard {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
using Seconds = std::chrono::duration<double>;

/// Above 0 and at most a year, which keeps deadlines clear of overflow.
[[nodiscard]] inline bool is_valid_timeout(Seconds timeout) {
  return timeout > Seconds::zero() && timeout <= std::chrono::years(1);
}

inline void require_valid_timeout(Seconds timeout) {
  if (!is_valid_timeout(timeout)) fail("the timeout must be above 0 s and at most a year, not {} s", timeout.count());
}

[[nodiscard]] inline Deadline after(Seconds wait) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(wait);
}

/// Paces a polling loop. It yields the core from the start, and sleeps once the wait has grown long
/// enough for a late wake-up not to matter.
class Backoff {
 public:
  /// Lets a moment pass. Returns false at once if `deadline` has passed.
  bool pause(Deadline deadline = Deadline::max()) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (!waiting_) since_ = now;
    waiting_ = true;
    if (const Clock::duration waited = now - since_; waited < kEager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 64, kLongestSleep));
    }
    return true;
  }

  /// Something happened, so the next pause begins a new wait.
  void reset() { waiting_ = false; }

 private:
  static constexpr Clock::duration kEager = std::chrono::milliseconds(2);
  static constexpr Clock::duration kLongestSleep = std::chrono::milliseconds(1);

  bool waiting_ = false;
  Clock::time_point since_;
};

/// Polls `done` until it returns true, or `deadline` passes. Returns its last answer.
template <class Done>
[[nodiscard]] bool wait_until(Deadline deadline, Done done) {
  for (Backoff backoff; !done();) {
    if (!backoff.pause(deadline)) return false;
  }
  return true;
}

}  // namespace reshard
