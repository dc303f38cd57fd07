#pragma once

#include <functional>
#include <map>
#include <string>

#include "interface/support/json.h"

namespace reshard {

/// A Migration turns files of version 1, in which each module had one of a closed list of roles, into version 2.
class Migration {
 public:
  /// Gives `add` a file for each family in `file`. Throws InputError, naming the family and the field.
  void migrate(const Json& file, const std::function<void(const Json&)>& add);

 private:
  [[nodiscard]] Json migrate_family(const Json& object);

  /// Those read so far, with what they inherit. `like` means the built-in ones as they were in version 1.
  std::map<std::string, Json> families_;
};

}  // namespace reshard
