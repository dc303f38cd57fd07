#include "backends/models/fusions.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backends/models/expansion.h"
#include "backends/models/language/walk.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {

/// A rule's names follow a layer's prefix. Those with a '#' come first, and stand for each expert's in turn.
class Fusions::Rules : language::Walk {
 public:
  Rules(const Model& of, std::string_view holder, const Facts& facts)
      : model(of), library(built_in_library(holder)), environment_(of.expansion().environment()) {
    const language::Definition& family = *model.family().definition;
    environment_.definitions.insert(environment_.definitions.begin(), &library);
    for (const auto& [name, fact] : facts) {
      language::Value& value = environment_.facts[name];
      if (const auto* number = std::get_if<std::int64_t>(&fact)) value = language::Value(*number);
      if (const auto* text = std::get_if<std::string>(&fact)) value = language::Value(*text);
    }
    scope = language::Scope::of(environment_, family)->with(&library.let);
    if (const auto own = family.holders.find(holder); own != family.holders.end()) {
      scope = scope->enter(own->second);
      walk_inside(own->second, *scope);
    }
    walk_block("parameters", *scope);
  }

  /// The parameter that `weight` is in, if a rule applies whose other weights are not `taken`.
  [[nodiscard]] std::optional<FusedParameter> around(const Weight& weight, const std::vector<bool>& taken) const {
    const std::string prefix = weight.layer == Weight::kNone ? "" : model.layers()[weight.layer];
    const auto candidates =
        by_member_.find(weight.tensor.name.substr(std::min(prefix.size(), weight.tensor.name.size())));
    if (candidates == by_member_.end()) return std::nullopt;
    for (const std::size_t place : candidates->second) {
      const Rule& rule = rules_[place];
      FusedParameter parameter{prefix + rule.name, members_of(rule, prefix), {}, 0, rule.copies};
      if (std::ranges::any_of(parameter.weights, [&](const Weight* member) {
            return member == nullptr || taken[member - model.weights().data()];
          })) {
        continue;
      }
      require_fit(rule, parameter.weights);
      parameter.dtype = rule.fp32 ? DType::f32 : common_dtype(parameter.weights);
      if (rule.in_a_slot > 0) parameter.slots = std::ssize(parameter.weights) / rule.in_a_slot;
      return parameter;
    }
    return std::nullopt;
  }

  const Model& model;
  const language::Definition& library;
  language::Scope::Pointer scope;

 private:
  static constexpr std::size_t kMaxRules = 1000;

  struct Rule {
    std::string name;
    std::vector<std::string> members;
    std::int64_t copies;
    bool fp32;
    std::string_view place;
    std::int64_t in_a_slot = 0;
  };

  /// The weights of a slot lie one under another, and all slots are alike.
  static void require_fit(const Rule& rule, std::span<const Weight* const> weights) {
    const std::size_t period = rule.in_a_slot > 0 ? rule.in_a_slot : weights.size();
    for (std::size_t member = 1; member < weights.size(); ++member) {
      const Tensor& own = weights[member]->tensor;
      const Weight& other = *weights[member < period ? 0 : member % period];
      const Shape& shape = other.tensor.shape;
      const std::ptrdiff_t first_axis = member < period ? 1 : 0;
      if (!shape.empty() && own.shape.size() == shape.size() && weights[member]->tp_axis == other.tp_axis &&
          std::equal(shape.begin() + first_axis, shape.end(), own.shape.begin() + first_axis)) {
        continue;
      }
      fail("{}: {} {} and {} {} differ in shape or in 'tp', so they cannot be fused; correct 'of'", rule.place,
           other.tensor.name, to_string(shape), own.name, to_string(own.shape));
    }
  }

  static std::string of_expert(std::string name, std::int64_t expert) {
    if (const std::size_t at = name.find('#'); at != std::string::npos) name.replace(at, 1, std::to_string(expert));
    return name;
  }

  [[nodiscard]] std::vector<const Weight*> members_of(const Rule& rule, const std::string& prefix) const {
    const std::span members(rule.members);
    std::vector<const Weight*> weights;
    const std::int64_t experts = rule.in_a_slot > 0 ? std::max<std::int64_t>(model.dimensions().experts, 1) : 0;
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      for (const std::string& name : members.first(rule.in_a_slot)) {
        weights.push_back(model.find(of_expert(prefix + name, expert)));
      }
    }
    for (const std::string& name : members.subspan(rule.in_a_slot)) weights.push_back(model.find(prefix + name));
    return weights;
  }

  void visit(const language::Entry& entry, const language::Scope& inside) override {
    if (!entry.parameter) fail("{}: only a 'parameter', a check or a group belongs here", entry.place);
    if (rules_.size() >= kMaxRules)
      fail("{}: the limit is {} parameters, and they hold for every layer", entry.place, kMaxRules);
    const std::string name = inside.text(entry.parameter);
    for (const char* star : {"weight", "bias"}) {
      Rule rule{
          language::with_star(name, star), {}, entry.copies ? inside.size(entry.copies) : 1, entry.fp32, entry.place};
      language::require_plain(rule.name, entry.parameter->place);
      for (const language::Field& member : entry.of)
        rule.members.push_back(language::with_star(inside.text(member), star));
      if (rule.members.empty()) rule.members.push_back(rule.name);
      const auto is_routed = [](const std::string& member) { return member.find('#') != std::string::npos; };
      rule.in_a_slot = std::ranges::count_if(rule.members, is_routed);
      if (rule.in_a_slot > 0 &&
          (std::ssize(rule.members) % rule.in_a_slot != 0 || !std::ranges::is_partitioned(rule.members, is_routed))) {
        fail("{}: the names in 'of' that have no # must come last, and fill whole slots of {}", entry.place,
             rule.in_a_slot);
      }
      for (const std::string& member : rule.members) by_member_[of_expert(member, 0)].push_back(rules_.size());
      rules_.push_back(std::move(rule));
      if (!language::has_star(name)) break;
    }
  }

  language::Environment environment_;
  std::vector<Rule> rules_;
  std::unordered_map<std::string, std::vector<std::size_t>> by_member_;
};

bool Fusions::are_described(const Family& family, std::string_view holder) {
  return family.definition->holders.contains(holder);
}

Fusions::Fusions(const Model& model, std::string_view holder, const Facts& facts)
    : rules_(std::make_shared<const Rules>(model, holder, facts)) {}

bool Fusions::flag(std::string_view name) const { return rules_->scope->flag(rules_->scope->named(name)); }

std::vector<std::string> Fusions::texts(std::string_view name) const {
  return rules_->scope->get(*rules_->scope->named(name), [](const language::Value& value) {
    std::vector<std::string> texts;
    for (const language::Value& item : value.list()) texts.push_back(item.text());
    return texts;
  });
}

std::vector<FusedParameter> Fusions::parameters() const {
  const std::span<const Weight> weights = rules_->model.weights();
  std::vector<bool> taken(weights.size());
  std::vector<FusedParameter> parameters;
  for (const Weight& weight : weights) {
    if (taken[&weight - weights.data()]) continue;
    std::optional<FusedParameter> fused = rules_->around(weight, taken);
    if (!fused && weight.expert != Weight::kNone) {
      fail("family '{}' does not say how {} is stacked; add a 'parameter' for it under '{}'",
           rules_->model.family().model_type, weight.tensor.name, rules_->library.name);
    }
    parameters.push_back(fused ? std::move(*fused) : FusedParameter{weight.tensor.name, {&weight}, weight.dtype});
    for (const Weight* member : parameters.back().weights) taken[member - weights.data()] = true;
  }
  return parameters;
}

}  // namespace reshard
