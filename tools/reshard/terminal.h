// These print the program's output.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json_fwd.hpp>

namespace reshard::cli {

/// "1.50 GiB"
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

/// `text` with control characters spelled out, so that a name from a file cannot control the terminal.
[[nodiscard]] std::string printable(std::string_view text);

/// Prints one line, made printable, to standard output.
template <class... Args>
void print_line(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("{}\n", printable(fmt::format(format, std::forward<Args>(args)...)));
}

/// Prints rows of equally many cells, made printable, in columns.
void print_table(std::vector<std::vector<std::string>> rows);

/// Prints one line of ASCII. Bytes of a file's name that are not UTF-8 become U+FFFD.
void print_json(const nlohmann::json& value);

/// Prints "reshard: `message`" to standard error.
void say(std::string_view message);

/// A line on standard error that is redrawn as work goes on, and cleared at the end. Silent unless that is a terminal.
class ProgressLine {
 public:
  /// `last_step` says what is still going on at 100%.
  explicit ProgressLine(std::string_view last_step);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void show(std::int64_t done, std::int64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  std::string last_step_;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_ = {};
};

}  // namespace reshard::cli
