#include "backends/models/family.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include <fmt/format.h>

#include "backends/models/built_in_files.h"
#include "backends/models/language/definition.h"
#include "backends/models/version1/migration.h"
#include "interface/support/file.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

using language::Definition;

constexpr std::string_view kFamiliesFormat = "reshard-families";
constexpr const char* kFamiliesVariable = "RESHARD_FAMILIES";
constexpr std::int64_t kMaxFamilyBytes = std::int64_t{1} << 20;
constexpr std::size_t kMaxFamilies = 1000;

/// Whether it is a library, and its name.
using FamilyKey = std::pair<bool, std::string>;

std::recursive_mutex& families_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

Family family_of(Definition definition) {
  const auto shared = std::make_shared<const Definition>(std::move(definition));
  return {shared->name, shared->architecture, shared};
}

bool is_of_kind(const BuiltInFile& file, bool is_library) {
  return file.folder != "version1" && (file.folder == "libraries") == is_library;
}

/// The users' families and libraries, in front of the built-in ones. Those are parsed only when they are asked for.
class Catalogue {
 public:
  void add_file(std::string_view text) {
    const Json file = parse_json(text);
    if (!file.is_object() || !file.contains("format") || file.at("format") != kFamiliesFormat) {
      fail(R"(it does not start like a file of families: {{"format": "{}", "version": 2, ...)", kFamiliesFormat);
    }
    const Json version = file.value("version", Json());
    if (version == 1) return migration_.migrate(file, [&](const Json& family) { add(family, false); });
    if (version != 2) {
      fail("its version is {:.80}, and this release reads versions 1 and 2{}", version.dump(),
           version.is_string() ? ", without quotes" : "");
    }
    if (file.contains("families")) fail("a file of version 2 is one family, and only one of version 1 has 'families'");
    add(file, true);
  }

  [[nodiscard]] const Family* find(const FamilyKey& key) const {
    const auto own = own_.find(key);
    return own != own_.end() ? &own->second : find_built_in(key);
  }

  /// The built-in ones are first.
  [[nodiscard]] std::vector<std::string> names(bool of_libraries) const {
    std::vector<std::string> names;
    for (const BuiltInFile& file : built_in_files()) {
      if (is_of_kind(file, of_libraries)) names.emplace_back(file.name);
    }
    for (const auto& [key, family] : own_) {
      if (key.first == of_libraries && std::ranges::count(names, key.second) == 0) names.push_back(key.second);
    }
    return names;
  }

 private:
  static const Family* find_built_in(const FamilyKey& key) {
    static std::map<FamilyKey, const Family> parsed;
    const std::scoped_lock lock(families_mutex());
    if (const auto known = parsed.find(key); known != parsed.end()) return &known->second;
    const auto file = std::ranges::find_if(built_in_files(), [&](const BuiltInFile& candidate) {
      return candidate.name == key.second && is_of_kind(candidate, key.first);
    });
    if (file == built_in_files().end()) return nullptr;
    return &parsed.emplace(key, Catalogue().read(parse_json(file->text), false)).first->second;
  }

  /// A file can name only those before it, so there are no cycles.
  [[nodiscard]] Family read(const Json& file, bool is_strict) const {
    const auto earlier = [&](const std::string& name, bool is_library) -> const Definition& {
      if (const Family* found = find({is_library, name})) return *found->definition;
      fail("it {} '{}', but the {} before it are {}", is_library ? "includes" : "is like", name,
           is_library ? "libraries" : "families", fmt::join(names(is_library), ", "));
    };
    return family_of(language::read_definition(file, earlier, is_strict));
  }

  void add(const Json& file, bool is_strict) {
    if (own_.size() == kMaxFamilies)
      fail("there are more than {} families; list only those that you need", kMaxFamilies);
    const Family family = read(file, is_strict);
    own_[{family.definition->is_library, family.model_type}] = family;
  }

  std::map<FamilyKey, Family> own_;
  Migration migration_;
};

/// Paths, each with its file's text.
using FamilyFiles = std::vector<std::pair<std::string, std::string>>;

FamilyFiles users_files() {
  const char* list = std::getenv(kFamiliesVariable);
  FamilyFiles files;
  for (std::string_view rest = list == nullptr ? "" : list; !rest.empty();) {
    const std::string path(rest.substr(0, rest.find(':')));
    rest.remove_prefix(std::min(rest.size(), path.size() + 1));
    if (!path.empty()) files.emplace_back(path, read_text(path, kMaxFamilyBytes));
  }
  return files;
}

const Catalogue& current_catalogue() {
  // Models point into these, so one is kept even after its files have changed.
  static std::map<FamilyFiles, const Catalogue> catalogues;
  return within(kFamiliesVariable, []() -> const Catalogue& {
    const FamilyFiles files = users_files();
    const std::scoped_lock lock(families_mutex());
    if (const auto known = catalogues.find(files); known != catalogues.end()) return known->second;
    Catalogue catalogue;
    for (const auto& file : files) within(file.first, [&] { catalogue.add_file(file.second); });
    return catalogues.emplace(files, std::move(catalogue)).first->second;
  });
}

}  // namespace

bool Family::has_mtp() const { return definition->mtp != nullptr; }

const Family* find_family(const Config& config) {
  const Catalogue& catalogue = current_catalogue();
  if (std::string name = config.text("model_type"); !name.empty()) return catalogue.find({false, std::move(name)});
  const std::string architecture = config.architecture();
  if (architecture.empty()) return nullptr;
  for (const std::string& name : catalogue.names(false)) {
    if (const Family* family = catalogue.find({false, name}); family->architecture == architecture) return family;
  }
  return nullptr;
}

const Family* find_language_model(const Config& config) {
  const std::string architecture = config.architecture();
  const Family* family = find_family(config);
  const bool generates = family != nullptr && (architecture.empty() || architecture == family->architecture ||
                                               (architecture.ends_with("ForCausalLM") && !family->definition->config));
  return generates ? family : nullptr;
}

std::vector<std::string> family_names() { return current_catalogue().names(false); }

const Definition& built_in_library(std::string_view name) {
  return *Catalogue().find({true, std::string(name)})->definition;
}

}  // namespace reshard
