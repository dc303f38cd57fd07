#include "terminal.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

namespace reshard::cli {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";
constexpr std::chrono::milliseconds kRedrawEvery{100};

}  // namespace

std::string format_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : value < 100 ? 1 : 0, kUnits[unit]);
}

std::string printable(std::string_view text) {
  std::string safe;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    // U+0080 to U+009F are control characters too.
    const bool wide_control = byte == 0xc2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xa0;
    if (byte >= ' ' && byte != 0x7f && !wide_control) {
      safe += text[at];
    } else {
      safe += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[wide_control ? ++at : at]));
    }
  }
  return safe;
}

void print_table(std::vector<std::vector<std::string>> rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) fmt::print("{:{}}  ", row[column], widths[column]);
    fmt::print("{}\n", row.back());
  }
}

void print_json(const nlohmann::json& value) {
  fmt::print("{}\n", value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
}

void say(std::string_view message) {
  std::fflush(stdout);  // Keeps the order where both go to one file.
  std::fputs(fmt::format("reshard: {}\n", printable(message)).c_str(), stderr);
}

ProgressLine::ProgressLine(std::string_view last_step)
    : last_step_(last_step), on_terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
  if (drawn_ != Clock::time_point()) std::fputs(kClearLine.data(), stderr);
}

void ProgressLine::show(std::int64_t done, std::int64_t total) {
  const Clock::time_point now = Clock::now();
  if (!on_terminal_ || done == 0 || (now - drawn_ < kRedrawEvery && done < total)) return;
  drawn_ = now;
  const double rate = static_cast<double>(done) / std::chrono::duration<double>(now - start_).count();
  const std::string rest =
      done < total ? fmt::format("{:.0f} s left", static_cast<double>(total - done) / rate) : last_step_;
  fmt::print(stderr, "{}{:3}%  {} of {}  {}/s  {}", kClearLine, 100 * done / total, format_bytes(done),
             format_bytes(total), format_bytes(static_cast<std::int64_t>(rate)), rest);
}

}  // namespace reshard::cli
