#pragma once

#include <cstdint>
#include <string>
#include <utility>

// These parse the values of options. Each function throws InputError, quoting the word.

namespace reshard::cli {

/// 0 or more.
[[nodiscard]] int parse_index(const std::string& word);
/// 1 or more.
[[nodiscard]] int parse_count(const std::string& word);
/// Finite, and not negative.
[[nodiscard]] double parse_real(const std::string& word);
/// Bytes, such as "4096", "4KiB" or "512MiB".
[[nodiscard]] std::int64_t parse_size(const std::string& word);
/// Bytes a second, from such as "400Gbit", "2.5Gbit/s" or "50GB/s".
[[nodiscard]] double parse_rate(const std::string& word);
/// "OLD=NEW"
[[nodiscard]] std::pair<std::string, std::string> parse_pair(const std::string& word);

}  // namespace reshard::cli
