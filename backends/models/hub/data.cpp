#include "backends/models/hub/data.h"

#include <algorithm>
#include <tuple>

#include "backends/models/megatron_table.h"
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

/// The names within their layer of the tensors in the first of Megatron's parameters whose name ends in `end`.
std::vector<std::string> names_in(const Model& model, const MegatronTable& table, std::string_view end) {
  const auto found = std::ranges::find_if(table.names(), [&](const std::string& name) { return name.ends_with(end); });
  std::vector<std::string> names;
  if (found == table.names().end()) return names;
  for (const View& segment : table.parameter(found - table.names().begin()).segments) {
    for (const Tensor& tensor : segment.tensors()) {
      const int layer = model.find(tensor.name)->layer;
      if (layer != Weight::kNone) names.push_back("." + tensor.name.substr(model.layers()[layer].size()));
    }
  }
  return names;
}

/// transformers' usual names in memory. Megatron's parameters tell which tensors are gate, up, down and the router.
std::vector<Rule> rules_for_experts_of(const Model& model) {
  std::vector<Rule> rules;
  if (std::ranges::count(model.weights(), 0, &Weight::expert) == 0) return rules;
  const MegatronTable table(model, false);
  for (const auto& [held, end, count] : {std::tuple{".mlp.experts.down_proj", "local_experts.0.linear_fc2.weight", 1U},
                                         {".mlp.experts.gate_up_proj", "local_experts.0.linear_fc1.weight", 2U}}) {
    std::vector<std::string> names = names_in(model, table, end);
    if (names.size() != count) return {};
    for (std::string& name : names) name.replace(name.find('0'), 1, "#");
    Json steps = Json::array({Json::array({"stack"})});
    if (count > 1) steps.push_back(Json::array({"join", 1}));
    rules.push_back({{NamePattern(held)}, patterns_of(Json(names)), std::move(steps)});
  }
  constexpr std::string_view kRouter = ".mlp.gate.weight";
  for (const std::string& name : names_in(model, table, "mlp.router.weight")) {
    if (name != kRouter) rules.push_back({{NamePattern(kRouter)}, {NamePattern(name)}});
  }
  return rules;
}

std::vector<Rule> rules_of_family(const Config& config) {
  std::vector<Rule> found;
  // A config that does not fit its family is refused later, with the tensors at hand.
  static_cast<void>(failure_of([&] { found = rules_for_experts_of(Model(config)); }));
  return found;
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
         [&] { reading_json([&] { add_parts(entry, config.architecture(), config.json(), "", all); }); });
  return all;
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
