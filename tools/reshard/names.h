// These shorten lists of names and numbers for printing.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace reshard::cli {

/// `name` with "*" for each step that is a number: "model.layers.*.mlp.experts.*.w1.weight".
[[nodiscard]] std::string name_pattern(std::string_view name);

/// The numbers that name_pattern() takes out.
[[nodiscard]] std::vector<std::int64_t> numbers_of(std::string_view name);

/// "0-3, 8", for numbers that ascend.
[[nodiscard]] std::string format_ranges(std::span<const int> numbers);

/// "1 rank", "2 ranks"
[[nodiscard]] std::string count_of(std::size_t count, std::string_view noun);

/// "a, b, c and 4 more"
[[nodiscard]] std::string some_of(std::span<const std::string> names);

}  // namespace reshard::cli
