#include "backends/models/language/definition.h"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/format.h>

#include "interface/support/fail.h"

namespace reshard::language {
namespace {

constexpr std::array kHolders{"vllm", "sglang"};
constexpr std::int64_t kMaxAxes = 8;
constexpr std::size_t kMaxNameLength = 256;

const Json& object_at(const Json& object, const char* key) {
  if (!object.at(key).is_object()) fail("'{}' must be an object", key);
  return object.at(key);
}

bool flag_at(const Json& object, const char* key) {
  if (!object.contains(key)) return false;
  if (!object.at(key).is_boolean()) fail("'{}' must be true or false", key);
  return object.at(key).get<bool>();
}

void collect_names(const Node& node, std::set<std::string>& names) {
  if (node.kind == Node::Kind::name) names.insert(node.name);
  for (const Node& operand : node.operands) collect_names(operand, names);
}

void inherit(Definition& heir, const Definition& other) {
  const auto update = [](auto& map, const auto& more) {
    for (const auto& [name, value] : more) map.insert_or_assign(name, value);
  };
  if (!other.architecture.empty()) heir.architecture = other.architecture;
  if (other.config) heir.config = other.config;
  if (other.mtp) heir.mtp = other.mtp;
  heir.defaults.merge_patch(other.defaults);
  update(heir.let, other.let);
  update(heir.settings, other.settings);
  update(heir.engine_config, other.engine_config);
  update(heir.blocks, other.blocks);
  update(heir.holders, other.holders);
  heir.mentioned.insert(other.mentioned.begin(), other.mentioned.end());
}

/// Adds a file's own fields to what it has inherited.
class DefinitionReader {
 public:
  DefinitionReader(Definition& definition, std::string title) : definition_(definition), title_(std::move(title)) {}

  void read(const Json& file) {
    within(title_, [&] {
      if (file.contains("architecture")) definition_.architecture = name_at(file, "architecture");
      if (file.contains("defaults")) definition_.defaults.merge_patch(object_at(file, "defaults"));
      for (const char* key : {"settings", "engine_config", "blocks"}) {
        if (!file.contains(key)) continue;
        for (const auto& item : object_at(file, key).items()) require_plain(item.key(), key);
      }
    });
    if (file.contains("config")) definition_.config = field(file.at("config"), title_ + ": config", Syntax::expression);
    if (file.contains("mtp")) definition_.mtp = field(file.at("mtp"), title_ + ": mtp", Syntax::name);
    if (file.contains("let")) read_let(file.at("let"), title_ + ": let", definition_.let);
    for (const auto& [key, fields] :
         {std::pair{"settings", &definition_.settings}, {"engine_config", &definition_.engine_config}}) {
      for (const auto& item : members(file, key).items()) {
        (*fields)[item.key()] =
            field(item.value(), fmt::format("{}: {}.{}", title_, key, item.key()), Syntax::expression);
      }
    }
    for (const auto& item : members(file, "blocks").items()) {
      const std::string place = title_ + ": blocks." + item.key();
      if (!definition_.blocks.contains(item.key())) declared_.emplace_back(item.key(), place);
      definition_.blocks[item.key()] = block(item.value(), place);
    }
    for (const char* key : kHolders) {
      if (!file.contains(key)) continue;
      Entry& group = definition_.holders[key] = Entry{};
      group.place = fmt::format("{}: {}", title_, key);
      within(group.place, [&] { require_fields(file.at(key), {"let", "use", "about"}); });
      read_group(file.at(key), group);
    }
  }

  void require_used(const std::set<std::string>& elsewhere) const {
    for (const auto& [name, place] : declared_) {
      if (definition_.mentioned.contains(name) || elsewhere.contains(name)) continue;
      fail("{}: nothing uses '{}'; correct its spelling or remove it", place, name);
    }
  }

 private:
  enum class Syntax : std::uint8_t { expression, name };

  static const Json& members(const Json& file, const char* key) {
    static const Json none = Json::object();
    return file.contains(key) ? file.at(key) : none;
  }

  Field field(const Json& value, std::string place, Syntax syntax) {
    Node node = within(place, [&]() -> Node {
      if (value.is_string()) {
        const auto& text = value.get_ref<const std::string&>();
        return syntax == Syntax::name ? parse_template(text) : parse_expression(text);
      }
      if (syntax == Syntax::name) fail("it must be a string");
      if (value.is_structured() || value.is_number_float()) {
        fail("it must be an expression in a string, a whole number, true, false or null");
      }
      return {.constant = value.is_number() ? Value(as_integer(value)) : Value::of(value)};
    });
    collect_names(node, definition_.mentioned);
    return std::make_shared<Expression>(Expression{std::move(node), std::move(place)});
  }

  Field field_at(const Json& object, const char* key, const Entry& entry, Syntax syntax) {
    const auto found = object.find(key);
    return found == object.end() ? nullptr : field(*found, entry.place + "." + key, syntax);
  }

  std::vector<Field> fields_at(const Json& object, const char* key, const Entry& entry, Syntax syntax) {
    std::vector<Field> fields;
    if (!object.contains(key)) return fields;
    for (const Json& item : within(entry.place, [&]() -> const Json& { return list_at(object, key); })) {
      fields.push_back(field(item, entry.place + "." + key, syntax));
    }
    return fields;
  }

  void read_let(const Json& object, const std::string& place, Fields& let) {
    if (!object.is_object()) fail("{}: it must be an object", place);
    for (const auto& item : object.items()) {
      require_plain(item.key(), place);
      if (!let.contains(item.key())) declared_.emplace_back(item.key(), place);
      let[item.key()] = field(item.value(), place + "." + item.key(), Syntax::expression);
    }
  }

  Block block(const Json& list, const std::string& place) {
    if (!list.is_array()) fail("{}: it must be a list of entries", place);
    std::vector<Entry> entries;
    entries.reserve(list.size());
    for (const Json& object : list) entries.push_back(entry(object, fmt::format("{}[{}]", place, entries.size())));
    return std::make_shared<const std::vector<Entry>>(std::move(entries));
  }

  void read_group(const Json& object, Entry& group) {
    if (object.contains("let")) read_let(object.at("let"), group.place + ".let", group.let);
    if (!object.contains("use")) return;
    if (const Json& use = object.at("use"); use.is_string()) {
      group.use = within(group.place, [&] { return name_at(object, "use"); });
      definition_.mentioned.insert(group.use);
    } else {
      group.entries = block(use, group.place + ".use");
    }
  }

  static Entry::Kind kind_of(const Json& object) {
    const auto is = [&](const char* key, std::initializer_list<const char*> needed,
                        std::initializer_list<std::string_view> known) {
      if (!object.contains(key)) return false;
      require_fields(object, known);
      for (const char* other : needed) {
        if (!object.contains(other)) fail("it has '{}', so it needs '{}'", key, other);
      }
      return true;
    };
    using enum Entry::Kind;
    if (!object.is_object()) fail("expected an object, not {}", object.type_name());
    if (is("use", {}, {"use", "hub", "megatron", "config", "let", "for", "count", "if", "about"})) return group;
    if (is("require", {"else"}, {"require", "else", "if", "about"})) return check;
    if (is("copy_of", {"hub"}, {"hub", "copy_of", "if", "about"})) return copy;
    if (is("parameter", {}, {"parameter", "of", "copies", "fp32", "if", "about"})) return parameter;
    if (is("view", {"megatron"}, {"megatron", "view", "segments", "bias", "tp", "padded", "or_whole", "if", "about"})) {
      return view;
    }
    if (is("hub", {"shape"},
           {"hub", "shape", "bias", "tp", "heads", "fp8", "fp32", "buffer", "padded", "megatron", "or_whole", "tied_to",
            "if", "about"})) {
      return tensor;
    }
    fail("an entry must have one of the fields hub, view, use, require and parameter");
  }

  static void read_plain_fields(const Json& object, Entry& entry) {
    entry.kind = kind_of(object);
    for (const auto& [key, flag] : {std::pair{"fp8", &Entry::fp8},
                                    {"fp32", &Entry::fp32},
                                    {"buffer", &Entry::buffer},
                                    {"padded", &Entry::padded},
                                    {"or_whole", &Entry::or_whole}}) {
      entry.*flag = flag_at(object, key);
    }
    if (object.contains("for") != object.contains("count")) fail("'for' and 'count' go together");
    if (object.contains("for")) entry.counter = name_at(object, "for");
    const std::int64_t axes = entry.kind == Entry::Kind::tensor ? std::ssize(list_at(object, "shape")) : kMaxAxes;
    if (axes > kMaxAxes) fail("its shape has {} axes, and the limit is {}", axes, kMaxAxes);
    if (object.contains("tp")) {
      const Json& axis = object.at("tp");
      if (!axis.is_number_unsigned() || axis >= axes) {
        fail("'tp' must be the number of an axis, below {}, not {:.80}", axes, axis.dump());
      }
      entry.tp = axis.get<std::size_t>();
    }
    if (object.contains("heads") && !entry.tp) fail("it has 'heads', so it needs 'tp'");
    if (entry.padded && entry.tp != 0U) fail("it has 'padded', so 'tp' must be 0");
    if (entry.fp8 && (axes < 2 || entry.fp32)) fail("'fp8' is for matrices that are not 'fp32'");
  }

  Entry entry(const Json& object, std::string place) {
    Entry entry;
    entry.place = std::move(place);
    within(entry.place, [&] { read_plain_fields(object, entry); });
    for (const auto& [key, member] : {std::pair{"if", &Entry::condition},
                                      {"bias", &Entry::bias},
                                      {"heads", &Entry::heads},
                                      {"view", &Entry::view},
                                      {"require", &Entry::require},
                                      {"config", &Entry::config},
                                      {"count", &Entry::count},
                                      {"copies", &Entry::copies}}) {
      entry.*member = field_at(object, key, entry, Syntax::expression);
    }
    for (const auto& [key, member] : {std::pair{"hub", &Entry::hub},
                                      {"tied_to", &Entry::tied_to},
                                      {"copy_of", &Entry::copy_of},
                                      {"else", &Entry::otherwise},
                                      {"parameter", &Entry::parameter}}) {
      entry.*member = field_at(object, key, entry, Syntax::name);
    }
    const auto megatron = object.find("megatron");
    const bool is_as_on_hub = entry.hub && megatron != object.end() && *megatron == true;
    entry.megatron = is_as_on_hub ? entry.hub : field_at(object, "megatron", entry, Syntax::name);
    entry.shape = fields_at(object, "shape", entry, Syntax::expression);
    entry.segments = fields_at(object, "segments", entry, Syntax::name);
    entry.of = fields_at(object, "of", entry, Syntax::name);
    read_group(object, entry);
    return entry;
  }

  Definition& definition_;
  std::string title_;
  std::vector<std::pair<std::string, std::string>> declared_;  ///< The names that replace none, with their places.
};

void read_ancestors(const Json& file, const Finder& find, Definition& definition) {
  if (definition.is_library) {
    require_fields(file, {"format", "version", "library", "about", "include", "defaults", "config", "let", "blocks",
                          "mtp", "settings"});
  } else {
    require_fields(file, {"format", "version", "model_type", "architecture", "about", "like", "include", "defaults",
                          "config", "let", "blocks", "mtp", "settings", "engine_config", "vllm", "sglang"});
    inherit(definition, file.contains("like") ? find(name_at(file, "like"), false) : find("common", true));
    // Anything but a new name may change what an engine's own class for the model holds.
    if (file.size() > 2 + file.count("format") + file.count("version") + file.count("about")) {
      definition.holders.erase("vllm");
      definition.holders.erase("sglang");
    }
    if (!file.contains("like") && !file.contains("architecture")) fail("it needs 'architecture', or else 'like'");
  }
  if (!file.contains("include")) return;
  std::set<Json> included;
  for (const Json& name : list_at(file, "include")) {
    if (!name.is_string() || !included.insert(name).second) fail("'include' must list libraries' names, each once");
    inherit(definition, find(name.get<std::string>(), true));
  }
}

}  // namespace

void require_fields(const Json& object, std::initializer_list<std::string_view> known) {
  if (!object.is_object()) fail("expected an object, not {}", object.type_name());
  for (const auto& item : object.items()) {
    if (std::ranges::find(known, item.key()) != known.end()) continue;
    fail("there is no field '{}'; the fields are {}", item.key(), fmt::join(known, ", "));
  }
}

bool is_plain(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameLength &&
         std::ranges::all_of(name, [](char letter) { return is_of_word(letter) || letter == '.' || letter == '-'; });
}

void require_plain(std::string_view name, std::string_view place) {
  if (is_plain(name)) return;
  fail("{}: a name must be 1 to {} letters, digits, '_', '-' and '.', not {}", place, kMaxNameLength,
       dump_json(name.substr(0, kMaxNameLength)));
}

std::string text_at(const Json& object, const char* key) {
  if (!object.contains(key) || !object.at(key).is_string()) fail("'{}' must be a string", key);
  return object.at(key).get<std::string>();
}

std::string name_at(const Json& object, const char* key) {
  std::string name = text_at(object, key);
  require_plain(name, key);
  return name;
}

const Json& list_at(const Json& object, const char* key) {
  if (!object.contains(key) || !object.at(key).is_array()) fail("'{}' must be a list", key);
  return object.at(key);
}

Definition read_definition(const Json& file, const Finder& find, bool is_strict) {
  Definition definition;
  definition.is_library = file.contains("library");
  definition.name = name_at(file, definition.is_library ? "library" : "model_type");
  const std::string title = fmt::format("{} '{}'", definition.is_library ? "library" : "family", definition.name);
  within(title, [&] { read_ancestors(file, find, definition); });
  DefinitionReader reader(definition, title);
  reader.read(file);
  if (is_strict && !definition.is_library) {
    std::set<std::string> elsewhere;
    for (const auto& [holder, group] : definition.holders) {
      const Definition& library = find(holder, true);
      elsewhere.insert(library.mentioned.begin(), library.mentioned.end());
      for (const auto& [name, value] : library.let) elsewhere.insert(name);
    }
    reader.require_used(elsewhere);
  }
  return definition;
}

}  // namespace reshard::language
