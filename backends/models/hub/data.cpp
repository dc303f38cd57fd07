#include "backends/models/hub/data.h"

#include <algorithm>

#include "backends/models/model.h"

namespace reshard::hub {
namespace {

std::vector<NamePattern> patterns_of(const Json& texts) {
  std::vector<NamePattern> patterns;
  for (const Json& text : texts) patterns.emplace_back(text.get<std::string>());
  return patterns;
}

Rule rule_of(const Json& rule) {
  if (rule.is_array()) return {patterns_of(rule.at(0)), patterns_of(rule.at(1))};
  return {patterns_of(rule.at("held")),
          patterns_of(rule.at("hub")),
          rule.value("steps", Json::array()),
          rule.contains("last"),
          rule.contains("if_like"),
          rule.contains("or_stacked"),
          rule.contains("hidden_axis") ? std::optional(rule.at("hidden_axis").get<std::size_t>()) : std::nullopt};
}

}  // namespace

Data::Data(std::string_view more) : more_(more.empty() ? Json::object() : parse_json(more)) {}

Json Data::find(const std::string& table, const std::string& key) const {
  if (more_.contains(table) && more_.at(table).contains(key)) return more_.at(table).at(key);
  // Only a table's own keys follow a single space, so the one entry is parsed without the others.
  const std::string title = fmt::format("\n\"{}\": ", table);
  const std::string heading = fmt::format("\n {}: ", dump_json(key));
  const std::string_view all = built_in_data();
  for (std::size_t start = all.find(title); start != std::string_view::npos; start = all.find(title, start + 1)) {
    const std::string_view entries = all.substr(start, all.find("\n}", start) - start);
    const std::size_t at = entries.find(heading);
    if (at == std::string_view::npos) continue;
    const std::string_view rest = entries.substr(at + heading.size());
    return parse_json(rest.substr(0, rest.find(",\n \"")));
  }
  return nullptr;
}

Json Data::model(const std::string& model_type) const { return find("models", model_type); }

std::vector<Rule> Data::rules(const std::string& key) const {
  const Json listed = find("conversions", key);
  std::vector<Rule> all;
  for (const Json& rule : listed) all.push_back(rule_of(rule));
  return all;
}

std::vector<Part> Data::parts(const Config& config) const {
  const std::string type = model_type_of(config);
  const Json entry = model(type);
  if (entry.is_null()) return {find_family(config) != nullptr ? Part{"", rules_of_family(config)} : Part{"", {}, type}};
  std::vector<Part> all;
  within(config.origin(),
         [&] { reading_json([&] { add_parts(entry, config.text("architectures"), config.json(), "", all); }); });
  return all;
}

std::vector<Rule> Data::rules_of_family(const Config& config) const {
  std::vector<Rule> found;
  // A config that does not fit its family is refused later, with the tensors at hand.
  static_cast<void>(failure_of([&] {
    const Model model(config);
    const auto expert =
        std::ranges::find_if(model.weights(), [](const Weight& weight) { return weight.expert != Weight::kNone; });
    if (expert != model.weights().end()) {
      found = rules(expert->tensor.name.find(".block_sparse_moe.") == std::string::npos ? "qwen2_moe" : "mixtral");
    }
  }));
  return found;
}

void Data::add_parts(const Json& entry, const std::string& class_name, const Json& config, const std::string& prefix,
                     std::vector<Part>& parts) const {
  const Json listed = entry.value("other_parts", Json::object()).value(class_name, entry.value("parts", Json::array()));
  for (const Json& part : listed) {
    const std::string path = prefix + part.at(0).get<std::string>();
    const auto key = part.at(1).get<std::string>();
    if (part.size() == 2) {
      parts.push_back({path, rules(key)});
      continue;
    }
    const Json section = config.contains(key) && config.at(key).is_object() ? config.at(key) : Json::object();
    std::string type = section.value("model_type", Json()).is_string() ? section.value("model_type", "") : "";
    if (type.empty()) type = part.at(2).get<std::string>();
    const Json inner = model(type);
    if (inner.is_null()) {
      parts.push_back({path, {}, type});
      continue;
    }
    const auto inner_class = part.at(3).get<std::string>();
    add_parts(inner, inner_class.ends_with("Model") ? inner.value("base", inner_class) : inner_class, section, path,
              parts);
  }
}

std::string model_type_of(const Config& config) {
  const Family* family = find_family(config);
  return family != nullptr ? family->model_type : config.text("model_type");
}

Config text_config_of(const Config& config) {
  const Json& json = config.json();
  if (!json.contains("text_config") || !json.at("text_config").is_object()) return config;
  return {dump_json(json.at("text_config")), fmt::format("the text_config of {}", config.origin())};
}

}  // namespace reshard::hub
