#include "backends/models/hub/stacks.h"

#include <algorithm>

#include "backends/models/hub/data.h"

namespace reshard {
namespace {

/// The rules of the parts that stack experts, in the order in which transformers applies them as it loads.
std::vector<hub::Rule> rules_for_experts(const hub::Data& data, const Config& config) {
  std::vector<hub::Rule> rules;
  for (const hub::Part& part : data.parts(config)) {
    if (std::ranges::any_of(part.rules, [](const hub::Rule& rule) { return rule.hidden_axis.has_value(); })) {
      fail("transformers 5 transposes the experts of {}, and no spec describes that", config.origin());
    }
    if (std::ranges::none_of(part.rules, &hub::Rule::stacks)) continue;
    rules.insert(rules.end(), part.rules.rbegin(), part.rules.rend());
  }
  return rules;
}

/// The stack that `weight`, of the first expert, is the first of; or nullopt.
std::optional<FusedParameter> stack_from(const Model& model, const Weight& weight, const hub::Rule& rule) {
  const std::string& name = weight.tensor.name;
  std::optional<hub::NamePattern::Match> match = rule.stacks() ? rule.hub.front().find(name) : std::nullopt;
  if (!match) return std::nullopt;
  FusedParameter stack{rule.held.front().replace(name, *match), {}, {}, model.dimensions().experts};
  for (std::int64_t expert = 0; expert < stack.slots; ++expert) {
    match->wildcards = {std::to_string(expert)};
    for (const hub::NamePattern& pattern : rule.hub) {
      const Weight* member = model.find(pattern.replace(name, *match));
      if (member == nullptr) return std::nullopt;
      stack.weights.push_back(member);
    }
  }
  stack.dtype = common_dtype(stack.weights);
  return stack;
}

void rename_within_layer(FusedParameter& parameter, const Model& model, std::span<const hub::Rule> rules) {
  const int layer = parameter.weights.front()->layer;
  for (const hub::Rule& rule : rules) {
    const auto match =
        rule.is_rename() && layer != Weight::kNone ? rule.hub.front().find(parameter.name) : std::nullopt;
    if (match && match->begin + 1 >= model.layers()[layer].size()) {
      parameter.name = rule.held.front().replace(parameter.name, *match);
    }
  }
}

}  // namespace

std::vector<FusedParameter> stacked_parameters(const Model& model) {
  const hub::Data data;
  const std::vector<hub::Rule> rules = rules_for_experts(data, model.config());
  const bool router_is_last = data.model(model.family().model_type).contains("router_last");
  std::vector<FusedParameter> parameters;
  std::vector<bool> taken(model.weights().size());
  for (const Weight& weight : model.weights()) {
    if (taken[&weight - model.weights().data()]) continue;
    std::optional<FusedParameter> stack;
    for (const hub::Rule& rule : rules) {
      if (!stack && weight.expert == 0) stack = stack_from(model, weight, rule);
    }
    if (!stack && weight.expert != Weight::kNone) {
      fail("reshard does not know how transformers 5 stacks {}", weight.tensor.name);
    }
    FusedParameter parameter = stack ? *stack : FusedParameter{weight.tensor.name, {&weight}, weight.dtype};
    for (const Weight* member : parameter.weights) taken[member - model.weights().data()] = true;
    rename_within_layer(parameter, model, rules);
    const bool passes_router =
        stack && router_is_last && !parameters.empty() && parameters.back().name.ends_with(".gate.weight");
    parameters.insert(parameters.end() - (passes_router ? 1 : 0), std::move(parameter));
  }
  return parameters;
}

}  // namespace reshard
