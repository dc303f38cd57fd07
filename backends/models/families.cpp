#include "backends/models/families.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

#include <fmt/format.h>

#include "interface/support/file.h"
#include "interface/support/json.h"

// This reads the format of docs/families.md.

namespace reshard {
namespace {

constexpr std::string_view kFormat = "reshard-families";
constexpr std::int64_t kVersion = 1;
constexpr const char* kVariable = "RESHARD_FAMILIES";
constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 20;

enum class Author : std::uint8_t { reshard, user };

struct Section {
  const char* name;
  std::vector<Module> Family::*modules;
};

constexpr std::array kSections{Section{"attention", &Family::attention}, Section{"mlp", &Family::mlp},
                               Section{"mixture", &Family::mixture}, Section{"norms", &Family::norms}};

struct RoleEntry {
  std::string_view section;
  std::string_view name;
  Role role;
  /// Roles of which a family must also have one each. The chains close, so a part is all there or not at all.
  std::vector<Role> needs;
  /// Trainers and engines fuse it with this one, so both have a bias or neither.
  std::optional<Role> fused_with = {};
};

const std::vector<RoleEntry>& roles() {
  using enum Role;
  static const std::vector<RoleEntry> table{
      {"attention", "q", q, {o}},
      {"attention", "k", k, {q, v}, q},
      {"attention", "v", v, {k}, k},
      {"attention", "o", o, {}},
      {"attention", "q_norm", q_norm, {k, k_norm}},
      {"attention", "k_norm", k_norm, {q_norm}},
      {"attention", "q_down", q_down, {q_down_norm, kv_down}},
      {"attention", "q_down_norm", q_down_norm, {q_up}},
      {"attention", "q_up", q_up, {q_down}},
      {"attention", "kv_down", kv_down, {q, kv_down_norm}},
      {"attention", "kv_down_norm", kv_down_norm, {kv_up}},
      {"attention", "kv_up", kv_up, {kv_down}},
      {"mlp", "gate", gate, {up}},
      {"mlp", "up", up, {down}, gate},
      {"mlp", "down", down, {gate}},
      {"mixture", "router", router, {expert_gate}},
      {"mixture", "router_bias", router_bias, {router}},
      {"mixture", "expert_gate", expert_gate, {expert_up}},
      {"mixture", "expert_up", expert_up, {expert_down}, expert_gate},
      {"mixture", "expert_down", expert_down, {router}},
      {"mixture", "shared_gate", shared_gate, {router, shared_up}},
      {"mixture", "shared_up", shared_up, {shared_down}, shared_gate},
      {"mixture", "shared_down", shared_down, {shared_gate}},
      {"mixture", "shared_scale", shared_scale, {shared_gate}},
      {"norms", "input_norm", input_norm, {post_attention_norm}},
      {"norms", "post_attention_norm", post_attention_norm, {input_norm}},
  };
  return table;
}

const RoleEntry& entry_of(Role role) { return *std::ranges::find(roles(), role, &RoleEntry::role); }

/// A misspelt field would otherwise pass for one that was left out.
void require_fields(const Json& object, std::initializer_list<std::string_view> known) {
  if (!object.is_object()) fail("expected an object, not {}", object.type_name());
  for (const auto& item : object.items()) {
    if (std::ranges::find(known, item.key()) != known.end()) continue;
    fail("there is no field '{}'; the fields are {}", item.key(), fmt::join(known, ", "));
  }
}

const Json& list_at(const Json& object, const char* key) {
  if (!object.contains(key) || !object.at(key).is_array()) fail("'{}' must be a list", key);
  return object.at(key);
}

bool is_plain(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return (letter < 128 && std::isalnum(letter) != 0) || letter == '_' || letter == '-' || letter == '.';
  });
}

std::string text_at(const Json& object, const char* key) {
  if (!object.contains(key) || !object.at(key).is_string()) fail("'{}' must be a string", key);
  return object.at(key).get<std::string>();
}

std::string name_at(const Json& object, const char* key) {
  std::string name = text_at(object, key);
  if (!is_plain(name)) fail("'{}' must be letters, digits, '_', '-' and '.', not '{}'", key, name);
  return name;
}

Condition condition_at(const Json& object, const char* key, bool if_absent) {
  if (!object.contains(key)) return if_absent;
  const Json& value = object.at(key);
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_string() || value == "true" || value == "false") {
    fail("'{}' must be true or false, without quotes, or the name of a flag in the config", key);
  }
  return name_at(object, key);
}

Role role_at(const Json& object, std::string_view section) {
  const std::string name = text_at(object, "role");
  std::vector<std::string_view> known;
  for (const RoleEntry& entry : roles()) {
    if (entry.section != section) continue;
    if (entry.name == name) return entry.role;
    known.push_back(entry.name);
  }
  fail("there is no role '{}' here; the roles are {}", name, fmt::join(known, ", "));
}

Module read_module(const Json& object, std::string_view section) {
  require_fields(object, {"role", "name", "bias", "if"});
  const Role role = role_at(object, section);
  Module module{text_at(object, "name"), role, condition_at(object, "bias", false), condition_at(object, "if", true)};
  std::string name = module.name;
  const std::size_t number = name.find("{}");
  if (is_routed_expert(role) != (number != std::string::npos)) {
    fail("'{}': the names of routed experts, and no others, have {{}} for the expert's number", name);
  }
  if (is_routed_expert(role)) name.erase(number, 2);
  if (!is_plain(name)) fail("'{}' is not the name of a module", module.name);
  if (role != Role::router_bias && name.ends_with(".weight")) fail("'{}': leave out the .weight", module.name);
  if (role == Role::router_bias && object.contains("bias")) fail("a router_bias cannot have a 'bias'");
  if (object.contains("if") && role != Role::q_norm && role != Role::k_norm && role != Role::router_bias &&
      role != Role::shared_scale) {
    fail("only q_norm, k_norm, router_bias and shared_scale can have an 'if'");
  }
  return module;
}

Config::Defaults read_defaults(const Json& object) {
  if (!object.is_object()) fail("expected an object, not {}", object.type_name());
  Config::Defaults defaults;
  for (const auto& item : object.items()) {
    if (item.value().is_boolean()) {
      defaults[item.key()] = item.value().get<bool>();
    } else {
      defaults[item.key()] = within(item.key(), [&] { return as_integer(item.value()); });
    }
  }
  return defaults;
}

void require_whole(const Family& family) {
  std::map<Role, const Module*> modules;
  std::set<std::string_view> names;
  for (const Section& section : kSections) {
    for (const Module& module : family.*section.modules) {
      if (!modules.emplace(module.role, &module).second) fail("the role {} is given twice", entry_of(module.role).name);
      if (!names.insert(module.name).second) fail("the name '{}' is given twice", module.name);
    }
  }
  for (const auto& [role, module] : modules) {
    const RoleEntry& entry = entry_of(role);
    for (const Role needed : entry.needs) {
      if (!modules.contains(needed)) fail("it has the role {}, but not {}", entry.name, entry_of(needed).name);
    }
    if (const auto other = entry.fused_with ? modules.find(*entry.fused_with) : modules.end();
        other != modules.end() && other->second->bias != module->bias) {
      fail("{} and {} must have the same 'bias'", entry_of(other->first).name, entry.name);
    }
  }
  if (modules.contains(Role::k) == modules.contains(Role::kv_down)) {
    fail("its attention must have either the role k or, if it is latent, kv_down");
  }
  if (family.mlp.empty() && family.mixture.empty()) fail("it has neither an 'mlp' nor a 'mixture'");
  if (family.norms.empty()) fail("it has no 'norms'");
}

Family parent_of(const Json& object, const std::vector<Family>& table) {
  if (!object.contains("like")) return {};
  const std::string name = name_at(object, "like");
  std::vector<std::string_view> known;
  for (const Family& family : table) {
    if (family.model_type == name) return family;
    known.push_back(family.model_type);
  }
  fail("it is like '{}', but the families before it are {}", name, fmt::join(known, ", "));
}

Family read_family(const Json& object, Author author, const std::vector<Family>& table) {
  require_fields(object,
                 {"model_type", "architecture", "like", "defaults", "attention", "mlp", "mixture", "norms", "mtp"});
  Family family = parent_of(object, table);
  family.model_type = name_at(object, "model_type");
  if (object.contains("architecture") || !object.contains("like")) {
    family.architecture = name_at(object, "architecture");
  }
  if (object.contains("defaults")) {
    family.defaults = within("defaults", [&] { return read_defaults(object.at("defaults")); });
  }
  if (object.contains("mtp")) {
    if (!object.at("mtp").is_boolean()) fail("'mtp' must be true or false");
    family.mtp = object.at("mtp").get<bool>();
  }
  for (const Section& section : kSections) {
    if (!object.contains(section.name)) continue;
    std::vector<Module>& modules = family.*section.modules;
    modules.clear();
    for (const Json& module : list_at(object, section.name)) {
      modules.push_back(within(fmt::format("{}[{}]", section.name, modules.size()),
                               [&] { return read_module(module, section.name); }));
    }
  }
  require_whole(family);

  const bool only_renames = object.contains("like") && object.size() == 2;
  if (!only_renames) family.served_as = author == Author::reshard ? family.model_type : "";
  return family;
}

/// Adds the families of `text` to `table`, in place of any with the same model_type.
void read_family_file(std::string_view text, Author author, std::vector<Family>& table) {
  const Json file = parse_json(text);
  if (!file.is_object() || !file.contains("format") || file.at("format") != kFormat) {
    fail(R"(it does not start like a file of families: {{"format": "{}", "version": {}, ...)", kFormat, kVersion);
  }
  if (const Json version = file.value("version", Json()); version != kVersion) {
    fail("its version is {}, and this release reads version {}", version.dump(), kVersion);
  }
  require_fields(file, {"format", "version", "families"});

  std::set<std::string> seen;
  for (const Json& object : list_at(file, "families")) {
    const bool named = object.contains("model_type") && object.at("model_type").is_string();
    const std::string place =
        named ? fmt::format("family '{}'", text_at(object, "model_type")) : fmt::format("families[{}]", seen.size());
    Family family = within(place, [&] { return read_family(object, author, table); });
    if (!seen.insert(family.model_type).second) fail("the {} is given twice", place);
    const auto namesake = std::ranges::find(table, family.model_type, &Family::model_type);
    (namesake == table.end() ? table.emplace_back() : *namesake) = std::move(family);
  }
}

/// Paths, each with its file's text.
using Files = std::vector<std::pair<std::string, std::string>>;

Files users_files() {
  const char* list = std::getenv(kVariable);
  Files files;
  for (std::string_view rest = list == nullptr ? "" : list; !rest.empty();) {
    const std::string path(rest.substr(0, rest.find(':')));
    rest.remove_prefix(std::min(rest.size(), path.size() + 1));
    if (!path.empty()) files.emplace_back(path, read_text(path, kMaxFileBytes));
  }
  return files;
}

std::vector<Family> make_table(const Files& files) {
  std::vector<Family> table;
  read_family_file(built_in_family_file(), Author::reshard, table);
  for (const auto& file : files) within(file.first, [&] { read_family_file(file.second, Author::user, table); });
  return table;
}

}  // namespace

std::span<const Family> families() {
  // Models point into these, so a table is kept even after its files have changed.
  static std::map<Files, const std::vector<Family>> tables;
  static std::mutex mutex;
  return within(kVariable, [] {
    const Files files = users_files();
    const std::scoped_lock lock(mutex);
    const auto known = tables.find(files);
    return std::span((known != tables.end() ? known : tables.emplace(files, make_table(files)).first)->second);
  });
}

}  // namespace reshard
