#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "backends/checkpoints/checkpoint.h"
#include "backends/checkpoints/name_selection.h"

namespace reshard::checkpoints {

/// A Selection applies OpenOptions::exclude and OpenOptions::rename, and sees that no two stored tensors end up under
/// one name.
class Selection {
 public:
  explicit Selection(const OpenOptions& options);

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

  /// Buffers of several names may share out a tensor, as Megatron's experts do a stack.
  struct Claims {
    Origin first;
    Box first_box;
    std::map<std::string, std::string> buffers;  ///< By their boxes, once there is a second name.
  };

  bool excludes(const std::string& name);
  void claim(const Piece& piece, const Origin& origin, const Place& place);

  NameSelection names_;
  bool exclude_must_match_;
  std::set<std::string> excluded_;
  std::unordered_map<std::string, Claims> claims_;  ///< By the tensor's name.
};

}  // namespace reshard::checkpoints
