#include "names.h"

#include <algorithm>

#include <fmt/format.h>

#include "interface/support/text.h"

namespace reshard::cli {
namespace {

std::vector<std::string_view> steps_of(std::string_view name) {
  std::vector<std::string_view> steps;
  for (std::size_t start = 0; start <= name.size(); start += steps.back().size() + 1) {
    steps.push_back(name.substr(start, name.find('.', start) - start));
  }
  return steps;
}

}  // namespace

std::string name_pattern(std::string_view name) {
  std::vector<std::string_view> steps = steps_of(name);
  for (std::string_view& step : steps) {
    if (parse_number<std::uint32_t>(step)) step = "*";
  }
  return fmt::format("{}", fmt::join(steps, "."));
}

std::vector<std::int64_t> numbers_of(std::string_view name) {
  std::vector<std::int64_t> numbers;
  for (const std::string_view step : steps_of(name)) {
    if (const auto number = parse_number<std::uint32_t>(step)) numbers.push_back(*number);
  }
  return numbers;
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
