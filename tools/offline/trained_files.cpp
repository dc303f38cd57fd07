#include "tools/offline/trained_files.h"

#include <algorithm>
#include <map>

#include "interface/support/file.h"
#include "interface/support/json.h"
#include "tools/offline/trained_settings.h"

namespace reshard {
namespace {

namespace fs = std::filesystem;

constexpr const char* kGeneration = "generation_config.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";

using Templates = std::map<std::string, std::string>;  ///< Their texts, by name.

bool is_template_file(const fs::path& name) {
  return name.stem() == "chat_template" || name.parent_path() == checkpoints::kTemplatesFolder;
}

bool is_tokenizer_file(const fs::path& name) {
  return !is_template_file(name) && name != kGeneration && !name.native().ends_with("processor_config.json");
}

/// The files that transformers saves beside a model, and what they say however a release spreads it over them.
class SmallFiles {
 public:
  explicit SmallFiles(fs::path folder)
      : folder_(std::move(folder)), names_(checkpoints::list_companions(folder_, checkpoints::is_usual_companion)) {}

  [[nodiscard]] const std::vector<fs::path>& names() const { return names_; }
  [[nodiscard]] bool has(const fs::path& name) const { return std::ranges::find(names_, name) != names_.end(); }

  [[nodiscard]] Config config(const char* name) const { return Config::read(folder_ / name); }

  [[nodiscard]] std::string bytes(const fs::path& name) const {
    const InputFile file(folder_ / name);
    return file.read(0, file.size());
  }

  /// The text of each token that was added to the vocabulary, by its id.
  [[nodiscard]] std::map<std::string, Json> added_tokens() const {
    std::map<std::string, Json> tokens;
    read("added_tokens.json", [&](const Json& json) {
      for (const auto& [text, id] : json.items()) tokens[dump_json(id)] = text;
    });
    read(kTokenizerConfig, [&](const Json& json) {
      const Json listed = json.value("added_tokens_decoder", Json());
      for (const auto& [id, token] : listed.items()) tokens[id] = token.at("content");
    });
    read(
        "tokenizer.json",
        [&](const Json& json) {
          for (const Json& token : json.value("added_tokens", Json()))
            tokens[dump_json(token.at("id"))] = token.at("content");
        },
        "added_tokens");
    return tokens;
  }

  /// The text of the eos_token and its like.
  [[nodiscard]] std::map<std::string, Json> special_tokens() const {
    std::map<std::string, Json> tokens;
    for (const char* name : {"special_tokens_map.json", kTokenizerConfig}) {
      read(name, [&](const Json& json) {
        for (const char* key : {"bos_token", "eos_token", "pad_token"}) {
          const Json token = json.value(key, Json());
          if (!token.is_null()) tokens[key] = token.is_object() ? token.at("content") : token;
        }
      });
    }
    return tokens;
  }

  /// transformers prefers the later of these sources.
  [[nodiscard]] Templates chat_templates() const {
    Templates templates;
    for (const char* file : {kTokenizerConfig, "chat_template.json"}) {
      read(file, [&](const Json& json) {
        const Json given = json.value("chat_template", Json());
        if (given.is_string()) templates["default"] = given.get<std::string>();
        if (!given.is_array()) return;
        for (const Json& named : given) {
          const auto name = named.at("name").get<std::string>();
          // It may become a file's.
          if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
            fail("'{}' cannot be the name of a chat template", name);
          templates[name] = named.at("template").get<std::string>();
        }
      });
    }
    for (const fs::path& name : names_) {
      if (name.extension() != ".jinja") continue;
      templates[name.has_parent_path() ? name.stem().string() : "default"] = text(name);
    }
    return templates;
  }

 private:
  [[nodiscard]] std::string text(const fs::path& name) const {
    return read_text(folder_ / name, checkpoints::kMaxCompanionBytes);
  }

  /// Calls `use` with the JSON in the file, if that is there; or with `only` one of its members.
  template <class Use>
  void read(const char* name, Use use, const char* only = nullptr) const {
    if (!has(name)) return;
    const std::string all = text(name);
    within((folder_ / name).string(),
           [&] { reading_json([&] { use(only == nullptr ? parse_json(all) : parse_json_member(all, only)); }); });
  }

  fs::path folder_;
  std::vector<fs::path> names_;
};

/// The keys that `base` lacks, or has another value for.
template <class Map>
std::vector<std::string> changed_keys(const Map& base, const Map& run) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : run) {
    if (!base.contains(key) || base.at(key) != value) keys.push_back(key);
  }
  return keys;
}

/// Changes one of the base's JSON files, if it has that.
template <class Edit>
void edit_file(checkpoints::Replacements& files, const SmallFiles& base, const char* name, Edit edit) {
  if (!base.has(name)) return;
  const Config before = files.contains(name) ? Config(files.at(name).value_or(""), name) : base.config(name);
  Json settings = before.settings();
  edit(settings);
  files[name] = before.with(settings).text();
}

void take_tokenizer(checkpoints::Replacements& files, const SmallFiles& base, const SmallFiles& run) {
  // The base's would overrule the run's, where releases keep the same thing in different files.
  for (const char* name : {"added_tokens.json", "special_tokens_map.json"}) files[name] = std::nullopt;
  for (const fs::path& name : run.names()) {
    if (is_tokenizer_file(name)) files[name] = run.bytes(name);
  }
  if (run.has(kTokenizerConfig)) return;
  edit_file(files, base, kTokenizerConfig, [](Json& settings) { settings.erase("added_tokens_decoder"); });
}

void set_templates(checkpoints::Replacements& files, const SmallFiles& base, const Templates& templates) {
  for (const fs::path& name : base.names()) {
    if (is_template_file(name)) files[name] = std::nullopt;
  }
  for (const auto& [name, text] : templates) {
    files[name == "default" ? "chat_template.jinja" : fs::path(checkpoints::kTemplatesFolder) / (name + ".jinja")] =
        text;
  }
  edit_file(files, base, kTokenizerConfig, [&](Json& settings) {
    // Older programs look only here.
    if (settings.erase("chat_template") > 0 && templates.contains("default"))
      settings["chat_template"] = templates.at("default");
  });
}

}  // namespace

checkpoints::Replacements trained_files(const fs::path& base_folder, const fs::path& run_folder, bool is_resized,
                                        std::vector<std::string>& notes) {
  const SmallFiles base(base_folder);
  const SmallFiles run(run_folder);
  const auto note = [&](const std::string& what) { notes.push_back("kept from the run: " + what); };
  checkpoints::Replacements files;
  if (run.has(kGeneration) && base.has(kGeneration)) {
    const Config before = base.config(kGeneration);
    const Config after = with_trained_generation(before, run.config(kGeneration), notes);
    if (after.text() != before.text()) files[kGeneration] = after.text();
  } else if (run.has(kGeneration)) {
    files[kGeneration] = run.bytes(kGeneration);
    note(kGeneration);
  }
  const bool has_tokenizer = std::ranges::any_of(run.names(), is_tokenizer_file);
  if (!has_tokenizer && std::ranges::none_of(run.names(), is_template_file)) return files;

  // Older releases may not load the run's tokenizer, so it is taken only for its vocabulary.
  const bool has_new_tokens = !changed_keys(base.added_tokens(), run.added_tokens()).empty();
  const bool takes_tokenizer = has_tokenizer && (has_new_tokens || is_resized || !base.has(kTokenizerConfig));
  if (takes_tokenizer) {
    take_tokenizer(files, base, run);
    note("the tokenizer");
  } else {
    const std::map<std::string, Json> tokens = run.special_tokens();
    for (const std::string& key : changed_keys(base.special_tokens(), tokens)) {
      for (const char* name : {kTokenizerConfig, "special_tokens_map.json"}) {
        edit_file(files, base, name, [&](Json& settings) { settings[key] = tokens.at(key); });
      }
      note(fmt::format("the tokenizer's {}, {}", key, dump_json(tokens.at(key))));
    }
  }

  Templates templates = run.chat_templates();
  Templates earlier = base.chat_templates();
  const std::vector<std::string> changed = changed_keys(earlier, templates);
  for (const std::string& name : changed) note(fmt::format("the chat template '{}'", name));
  templates.merge(earlier);
  // The base's may have been in the tokenizer_config.json that is replaced.
  if (takes_tokenizer || !changed.empty()) set_templates(files, base, templates);
  return files;
}

}  // namespace reshard
