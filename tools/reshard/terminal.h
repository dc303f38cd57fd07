#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace reshard::cli {

/// "1.50 GiB"
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

/// `text` with control characters spelled out, so that a name from a file cannot steer the terminal.
[[nodiscard]] std::string printable(std::string_view text);

/// Prints "reshard: `message`" to standard error.
void say(std::string_view message);

/// A line on standard error that is redrawn as work goes on, and cleared at the end. Silent unless that is a terminal.
class ProgressLine {
 public:
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void show(std::int64_t done, std::int64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_ = {};
};

}  // namespace reshard::cli
