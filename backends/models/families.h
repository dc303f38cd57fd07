#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backends/models/role.h"

namespace reshard {

/// A module of a decoder layer. Its tensors are `name` + ".weight" and perhaps ".bias"; the router's
/// bias alone is named in full. In an expert's name, "{}" stands for its number.
struct Module {
  std::string_view name;
  Role role;
};

/// The modules with these roles have a bias if the config sets `flag`, or always if there is no flag.
struct BiasRule {
  const char* flag = nullptr;
  std::vector<Role> roles;
};

/// One architecture. Modules are in the order in which transformers registers them, as FSDP1 needs.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  std::vector<Module> attention;
  std::vector<Module> mixture = {};  ///< Replaces the MLP in the layers that have experts.
  std::vector<Module> mtp = {};      ///< What a layer for multi-token prediction adds, if the family has such layers.
  std::vector<BiasRule> biases = {};
  std::int64_t default_head_size = 0;  ///< 0 means the hidden size over the heads.
};

[[nodiscard]] std::span<const Family> families();

}  // namespace reshard
