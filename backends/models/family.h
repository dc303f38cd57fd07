// A family describes one architecture, in the language of docs/families.md. The built-in ones are in families/.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/config.h"

namespace reshard {

namespace language {
struct Definition;
}

struct Family {
  std::string model_type;
  std::string architecture;
  std::shared_ptr<const language::Definition> definition;

  /// Whether it may have layers for multi-token prediction.
  [[nodiscard]] bool has_mtp() const;
};

/// The family that `config` names, or null. Those in the files that RESHARD_FAMILIES lists replace built-in ones.
/// It stays valid for good. Throws InputError, naming the file, if one is missing or malformed.
[[nodiscard]] const Family* find_family(const Config& config);

/// The same, but null for a classifier or a bare backbone, which has the family's model_type but not its tensors.
[[nodiscard]] const Family* find_language_model(const Config& config);

/// The model_type of each family.
[[nodiscard]] std::vector<std::string> family_names();

[[nodiscard]] const language::Definition& built_in_library(std::string_view name);

}  // namespace reshard
