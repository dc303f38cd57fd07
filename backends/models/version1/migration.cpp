#include "backends/models/version1/migration.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <vector>

#include <fmt/format.h>

#include "backends/models/built_in_files.h"
#include "backends/models/language/definition.h"

// families/libraries/version1.json has a block for each role. This checks a family, and lists those blocks.

namespace reshard {
namespace {

using language::list_at;
using language::name_at;
using language::require_fields;
using language::text_at;

constexpr std::array kSections{"attention", "mlp", "mixture", "norms"};

struct Role {
  std::string_view section;
  std::string_view name;
  /// Roles that a family must also have. The chains close, so a part is all there or not at all.
  std::array<std::string_view, 2> needs;
  /// Trainers fuse it with this one, so both have a bias or neither.
  std::string_view fused_with = {};
  bool is_optional = false;
};

constexpr auto kRoles = std::to_array<Role>({
    {"attention", "q", {"o"}},
    {"attention", "k", {"q", "v"}, "q"},
    {"attention", "v", {"k"}, "k"},
    {"attention", "o", {}},
    {"attention", "q_norm", {"k", "k_norm"}, {}, true},
    {"attention", "k_norm", {"q_norm"}, {}, true},
    {"attention", "q_down", {"q_down_norm", "kv_down"}},
    {"attention", "q_down_norm", {"q_up"}},
    {"attention", "q_up", {"q_down"}},
    {"attention", "kv_down", {"q", "kv_down_norm"}},
    {"attention", "kv_down_norm", {"kv_up"}},
    {"attention", "kv_up", {"kv_down"}},
    {"mlp", "gate", {"up"}},
    {"mlp", "up", {"down"}, "gate"},
    {"mlp", "down", {"gate"}},
    {"mixture", "router", {"expert_gate"}},
    {"mixture", "router_bias", {"router"}, {}, true},
    {"mixture", "expert_gate", {"expert_up"}},
    {"mixture", "expert_up", {"expert_down"}, "expert_gate"},
    {"mixture", "expert_down", {"router"}},
    {"mixture", "shared_gate", {"router", "shared_up"}},
    {"mixture", "shared_up", {"shared_down"}, "shared_gate"},
    {"mixture", "shared_down", {"shared_gate"}},
    {"mixture", "shared_scale", {"shared_gate"}, {}, true},
    {"norms", "input_norm", {"post_attention_norm"}},
    {"norms", "post_attention_norm", {"input_norm"}},
});

bool is_routed(std::string_view role) { return role.starts_with("expert_"); }

/// As an expression.
Json condition_at(const Json& module, const char* key, bool if_absent) {
  if (!module.contains(key)) return if_absent;
  const Json& value = module.at(key);
  if (value.is_boolean()) return value;
  if (!value.is_string() || value == "true" || value == "false") {
    fail("'{}' must be true or false, without quotes, or the name of a flag in the config", key);
  }
  return fmt::format("config['{}']", name_at(module, key));
}

const Role& role_at(const Json& module, std::string_view section) {
  const std::string name = text_at(module, "role");
  std::vector<std::string_view> known;
  for (const Role& role : kRoles) {
    if (role.section != section) continue;
    if (role.name == name) return role;
    known.push_back(role.name);
  }
  fail("there is no role '{}' here; the roles are {}", name, fmt::join(known, ", "));
}

void check_module(const Json& module, std::string_view section) {
  require_fields(module, {"role", "name", "bias", "if"});
  const Role& role = role_at(module, section);
  const std::string name = text_at(module, "name");
  condition_at(module, "bias", false);
  condition_at(module, "if", true);
  const std::size_t number = name.find("{}");
  if (is_routed(role.name) != (number != std::string::npos)) {
    fail("'{}': the names of routed experts, and no others, have {{}} for the expert's number", name);
  }
  if (!language::is_plain(is_routed(role.name) ? std::string(name).erase(number, 2) : name)) {
    fail("'{}' is not the name of a module", name);
  }
  if (role.name != "router_bias" && name.ends_with(".weight")) fail("'{}': leave out the .weight", name);
  if (role.name == "router_bias" && module.contains("bias")) fail("a router_bias cannot have a 'bias'");
  if (module.contains("if") && !role.is_optional)
    fail("only q_norm, k_norm, router_bias and shared_scale can have an 'if'");
}

void check_fields(const Json& object) {
  if (object.contains("defaults")) {
    const Json& defaults = object.at("defaults");
    if (!defaults.is_object()) fail("defaults: expected an object, not {}", defaults.type_name());
    for (const auto& item : defaults.items()) {
      if (!item.value().is_boolean()) within("defaults: " + item.key(), [&] { return as_integer(item.value()); });
    }
  }
  if (object.contains("mtp") && !object.at("mtp").is_boolean()) fail("'mtp' must be true or false");
  for (const char* section : kSections) {
    if (!object.contains(section)) continue;
    int place = 0;
    for (const Json& module : list_at(object, section)) {
      within(fmt::format("{}[{}]", section, place++), [&] { check_module(module, section); });
    }
  }
}

using Modules = std::map<std::string, Json, std::less<>>;

/// By role. Throws InputError unless they make a whole layer.
Modules modules_of(const Json& family) {
  Modules modules;
  std::set<std::string> names;
  for (const char* section : kSections) {
    for (const Json& module : family.value(section, Json::array())) {
      const std::string role = text_at(module, "role");
      if (!modules.emplace(role, module).second) fail("the role {} is given twice", role);
      if (!names.insert(text_at(module, "name")).second) fail("the name '{}' is given twice", text_at(module, "name"));
    }
  }
  for (const Role& role : kRoles) {
    const auto module = modules.find(role.name);
    if (module == modules.end()) continue;
    for (const std::string_view needed : role.needs) {
      if (!needed.empty() && !modules.contains(needed)) fail("it has the role {}, but not {}", role.name, needed);
    }
    if (const auto other = modules.find(role.fused_with);
        other != modules.end() &&
        condition_at(other->second, "bias", false) != condition_at(module->second, "bias", false)) {
      fail("{} and {} must have the same 'bias'", role.fused_with, role.name);
    }
  }
  if (modules.contains("k") == modules.contains("kv_down")) {
    fail("its attention must have either the role k or, if it is latent, kv_down");
  }
  if (!modules.contains("gate") && !modules.contains("router")) fail("it has neither an 'mlp' nor a 'mixture'");
  if (!modules.contains("input_norm")) fail("it has no 'norms'");
  return modules;
}

/// A run of expert modules repeats, whole, for each expert.
Json block_of(const Json& modules) {
  Json block = Json::array();
  for (const Json& module : modules) {
    const std::string role = text_at(module, "role");
    if (is_routed(role) && (block.empty() || !block.back().contains("for"))) {
      block.push_back({{"for", "expert"},
                       {"count", "experts"},
                       {"megatron", "mlp.experts.local_experts.{expert}."},
                       {"use", Json::array()}});
    }
    (is_routed(role) ? block.back().at("use") : block)
        .push_back({{"if", condition_at(module, "if", true)},
                    {"let", {{"bias", condition_at(module, "bias", false)}}},
                    {"use", "role_" + role}});
  }
  return block;
}

Json version2_of(const Json& family) {
  const Modules modules = modules_of(family);
  Json file{{"model_type", family.at("model_type")},
            {"architecture", family.at("architecture")},
            {"defaults", family.value("defaults", Json::object())},
            {"include", {family.value("mtp", false) ? "deepseek_mixture" : "mixture", "version1"}}};
  for (const char* section : kSections) file["blocks"][section] = block_of(family.value(section, Json::array()));

  Json& let = file["let"];
  for (const auto& [role, module] : modules) {
    std::string name = text_at(module, "name");
    if (is_routed(role)) name.insert(name.find("{}") + 1, "expert");
    let[role] = fmt::format("'{}'", name);
  }
  if (modules.contains("kv_down")) let["kv_heads"] = 0;
  if (!modules.contains("gate")) let["sparse"] = true;
  if (!modules.contains("router")) let["experts"] = 0;
  return file;
}

}  // namespace

Json Migration::migrate_family(const Json& object) {
  const std::string name = name_at(object, "model_type");
  const auto parent = object.contains("like") ? families_.find(name_at(object, "like")) : families_.end();
  // An engine serves a mere new name with the other family's class.
  if (object.contains("like") && object.size() == 2) {
    if (parent != families_.end()) families_[name] = parent->second;
    return object;
  }
  if (object.contains("like") && parent == families_.end()) {
    std::vector<std::string_view> known;
    for (const auto& [other, family] : families_) known.push_back(other);
    fail("it is like '{}', but the families of version 1 before it are {}", name_at(object, "like"),
         fmt::join(known, ", "));
  }
  if (object.contains("architecture") || parent == families_.end()) static_cast<void>(name_at(object, "architecture"));
  check_fields(object);
  Json family = parent == families_.end() ? Json::object() : parent->second;
  family.update(object);
  return version2_of(families_[name] = std::move(family));
}

void Migration::migrate(const Json& file, const std::function<void(const Json&)>& add) {
  if (families_.empty()) {
    const Json old = parse_json(std::ranges::find(built_in_files(), "version1", &BuiltInFile::folder)->text);
    for (const Json& object : old.at("families")) {
      Json family = object.contains("like") ? families_.at(text_at(object, "like")) : Json::object();
      family.update(object);
      families_[text_at(object, "model_type")] = std::move(family);
    }
  }
  require_fields(file, {"format", "version", "families"});
  std::set<std::string> seen;
  for (const Json& object : list_at(file, "families")) {
    const bool named = object.contains("model_type") && object.at("model_type").is_string();
    const std::string place =
        named ? fmt::format("family '{}'", text_at(object, "model_type")) : fmt::format("families[{}]", seen.size());
    add(within(place, [&] {
      require_fields(object,
                     {"model_type", "architecture", "like", "defaults", "attention", "mlp", "mixture", "norms", "mtp"});
      return migrate_family(object);
    }));
    if (!seen.insert(text_at(object, "model_type")).second) fail("the {} is given twice", place);
  }
}

}  // namespace reshard
