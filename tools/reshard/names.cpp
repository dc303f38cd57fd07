#include "names.h"

#include <algorithm>

#include <fmt/format.h>

namespace reshard::cli {

std::string name_pattern(std::string_view name) {
  std::string pattern;
  for (std::size_t start = 0; start <= name.size();) {
    const std::string_view step = name.substr(start, name.find('.', start) - start);
    const bool is_number = !step.empty() && step.find_first_not_of("0123456789") == std::string_view::npos;
    pattern.append(start == 0 ? "" : ".").append(is_number ? "*" : step);
    start += step.size() + 1;
  }
  return pattern;
}

std::string format_ranges(std::span<const int> numbers) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", numbers[first]);
    if (last > first) text += fmt::format("-{}", numbers[last]);
  }
  return text;
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string some_of(std::span<const std::string> names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 3);
  const std::string list = fmt::format("{}", fmt::join(names.first(shown), ", "));
  return shown == names.size() ? list : fmt::format("{} and {} more", list, names.size() - shown);
}

}  // namespace reshard::cli
