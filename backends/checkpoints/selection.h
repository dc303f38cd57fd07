#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "backends/checkpoints/checkpoint.h"

namespace reshard::checkpoints {

/// A Selection applies OpenOptions::exclude and OpenOptions::rename, and sees that no two stored tensors end up under
/// one name.
class Selection {
 public:
  explicit Selection(OpenOptions options);

  /// Drops and renames pieces. Returns false if the buffer is of no more use.
  /// Throws InputError for a refusal that is not excluded, or a name that is taken.
  [[nodiscard]] bool apply(StoredBuffer& stored);

  /// Throws InputError for a pattern or a prefix that has applied to nothing.
  void require_all_used() const;

  [[nodiscard]] const std::set<std::string>& excluded() const { return excluded_; }

 private:
  /// What a tensor was called in its file, and before it was renamed.
  struct Origin {
    std::string buffer;
    std::string hub_name;
  };

  bool excludes(const std::string& name);
  void rename(std::string& name);
  void claim(const std::string& name, const Origin& origin, const Place& place);

  OpenOptions options_;
  std::vector<bool> pattern_used_;
  std::vector<bool> prefix_used_;
  std::set<std::string> excluded_;
  std::unordered_map<std::string, Origin> origins_;
};

}  // namespace reshard::checkpoints
