// A family lists the modules of one architecture. The built-in ones are in families.json.
#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "backends/models/config.h"
#include "backends/models/role.h"

namespace reshard {

/// Always, never, or if the config sets the flag of this name.
using Condition = std::variant<bool, std::string>;

/// A module of a decoder layer. Its tensors are `name` + ".weight" and perhaps ".bias"; the router's
/// bias alone is named in full. In an expert's name, "{}" stands for its number.
struct Module {
  std::string name;
  Role role;
  Condition bias = false;
  Condition present = true;
};

/// One architecture. Modules are in the order in which transformers registers them, as FSDP1 needs.
struct Family {
  std::string model_type;
  std::string architecture;
  /// The built-in family whose class an engine builds for this one. Empty if a user described it.
  std::string served_as;
  std::vector<Module> attention;
  std::vector<Module> mlp;
  std::vector<Module> mixture;  ///< Replaces the MLP in the layers that have experts.
  std::vector<Module> norms;
  bool mtp = false;  ///< Whether it may have layers for multi-token prediction, in DeepSeek's form.
  Config::Defaults defaults;
};

/// The built-in families, and those of the files that RESHARD_FAMILIES lists, which replace their namesakes.
/// They stay valid for good. Throws InputError, naming the file, if one is missing or malformed.
[[nodiscard]] std::span<const Family> families();

/// The text of families.json.
[[nodiscard]] std::string_view built_in_family_file();

}  // namespace reshard
