#include "backends/checkpoints/name_selection.h"

#include <fnmatch.h>

#include "interface/support/fail.h"

namespace reshard::checkpoints {

NameSelection::NameSelection(std::vector<std::string> exclude, std::vector<std::pair<std::string, std::string>> rename)
    : exclude_(std::move(exclude)),
      rename_(std::move(rename)),
      pattern_used_(exclude_.size()),
      prefix_used_(rename_.size()) {}

bool NameSelection::excludes(const std::string& name) {
  bool matched = false;
  for (std::size_t index = 0; index < exclude_.size(); ++index) {
    if (::fnmatch(exclude_[index].c_str(), name.c_str(), 0) == 0) matched = pattern_used_[index] = true;
  }
  return matched;
}

std::string NameSelection::renamed(const std::string& name) {
  if (rename_.empty()) return name;
  std::string result = name;
  for (std::size_t index = 0; index < rename_.size(); ++index) {
    const auto& [from, to] = rename_[index];
    if (!name.starts_with(from)) continue;
    result.replace(0, from.size(), to);
    prefix_used_[index] = true;
    break;
  }
  const std::string& first = old_names_.try_emplace(result, name).first->second;
  if (first != name) fail("renaming gives both {} and {} the name {}", first, name, result);
  return result;
}

void NameSelection::require_patterns_used() const {
  for (std::size_t index = 0; index < exclude_.size(); ++index) {
    if (pattern_used_[index]) continue;
    fail("no tensor matches the pattern '{}' to exclude; use the names on the hub, which reshard inspect lists",
         exclude_[index]);
  }
}

void NameSelection::require_prefixes_used() const {
  for (std::size_t index = 0; index < rename_.size(); ++index) {
    if (!prefix_used_[index]) fail("no tensor is left with the prefix '{}' to rename", rename_[index].first);
  }
}

}  // namespace reshard::checkpoints
