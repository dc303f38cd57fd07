#include "words.h"

#include <cmath>
#include <limits>
#include <map>
#include <optional>

#include "interface/support/fail.h"
#include "interface/support/text.h"

namespace reshard::cli {
namespace {

int parse_at_least(int lowest, const std::string& word) {
  const int value = parse_number<int>(word).value_or(-1);
  if (value < lowest) fail("'{}' is not a whole number of {} or more", word, lowest);
  return value;
}

}  // namespace

int parse_index(const std::string& word) { return parse_at_least(0, word); }

int parse_count(const std::string& word) { return parse_at_least(1, word); }

double parse_real(const std::string& word) {
  const double value = parse_number<double>(word).value_or(-1);
  if (!std::isfinite(value) || value < 0) fail("'{}' is not a number of 0 or more", word);
  return value;
}

std::int64_t parse_size(const std::string& word) {
  static const std::map<std::string, int> shifts{{"", 0}, {"B", 0}, {"KiB", 10}, {"MiB", 20}, {"GiB", 30}};
  const std::size_t digits = std::min(word.find_first_not_of("0123456789"), word.size());
  const std::optional<std::int64_t> count = parse_number<std::int64_t>(word.substr(0, digits));
  const auto unit = shifts.find(word.substr(digits));
  if (!count || unit == shifts.end() || *count > std::numeric_limits<std::int64_t>::max() >> unit->second) {
    fail("'{}' is not a size; write it as 4096, 4KiB, 512MiB or 1GiB", word);
  }
  return *count << unit->second;
}

double parse_rate(const std::string& word) {
  static const std::map<std::string_view, double> bytes_in{
      {"Mbit", 1e6 / 8}, {"Gbit", 1e9 / 8}, {"Tbit", 1e12 / 8}, {"MB", 1e6}, {"GB", 1e9}};
  std::string_view text = word;
  if (text.ends_with("/s")) text.remove_suffix(2);
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::optional<double> count = parse_number<double>(text.substr(0, digits));
  const auto unit = bytes_in.find(text.substr(digits));
  if (!count || unit == bytes_in.end()) fail("'{}' is not a rate; write it as 500Mbit, 400Gbit or 50GB/s", word);
  const double rate = *count * unit->second;
  if (rate < 1 || !std::isfinite(rate)) fail("'{}' is not a finite rate of a byte a second or more", word);
  return rate;
}

std::pair<std::string, std::string> parse_pair(const std::string& word) {
  const std::size_t equals = word.find('=');
  if (equals == std::string::npos) fail("'{}' is not of the form OLD=NEW", word);
  return {word.substr(0, equals), word.substr(equals + 1)};
}

}  // namespace reshard::cli
