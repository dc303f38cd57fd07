#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace reshard::checkpoints {

/// What `exclude` and `rename` make of names, for a checkpoint and a live trainer alike. See OpenOptions.
class NameSelection {
 public:
  NameSelection(std::vector<std::string> exclude, std::vector<std::pair<std::string, std::string>> rename);

  [[nodiscard]] bool excludes(const std::string& name);

  /// Throws InputError if another name has been given the same new one.
  [[nodiscard]] std::string renamed(const std::string& name);

  /// Each throws InputError for a pattern, or a prefix, that has applied to nothing.
  void require_patterns_used() const;
  void require_prefixes_used() const;

 private:
  std::vector<std::string> exclude_;
  std::vector<std::pair<std::string, std::string>> rename_;
  std::vector<bool> pattern_used_;
  std::vector<bool> prefix_used_;
  std::unordered_map<std::string, std::string> old_names_;
};

}  // namespace reshard::checkpoints
