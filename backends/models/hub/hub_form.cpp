#include "backends/models/hub/hub_form.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "backends/models/hub/data.h"
#include "backends/models/hub/evidence.h"
#include "backends/models/hub/steps.h"
#include "interface/support/text.h"

namespace reshard {
namespace hub {

/// A rule for the names that start with `prefix`.
struct ScopedRule {
  std::string prefix;
  Rule rule;

  /// Where `name` has the rule's `which`-th name in memory.
  [[nodiscard]] std::optional<NamePattern::Match> find_held(std::size_t which, std::string_view name) const {
    if (!take_prefix(name, prefix)) return std::nullopt;
    std::optional<NamePattern::Match> match = hub::find_held(rule, which, name);
    if (!match) return std::nullopt;
    match->begin += prefix.size();
    match->end += prefix.size();
    return match;
  }
};

}  // namespace hub

namespace {

using hub::NamePattern;
using hub::Part;
using hub::Rule;
using hub::ScopedRule;

std::string renamed_by(std::span<const ScopedRule> renames, std::string name) {
  for (const ScopedRule& rename : renames) {
    if (const auto match = rename.find_held(0, name)) name = rename.rule.hub.front().replace(name, *match);
  }
  return name;
}

}  // namespace

class HubForm::Rules {
 public:
  Rules(Config config, std::span<const Tensor> held, const HubFormOptions& options) : config_(std::move(config)) {
    const hub::Data data(options.data);
    std::vector<Part> parts = data.parts(config_);
    for (Part& part : parts) {
      if (!part.unknown_type) continue;
      if (options.like.empty()) {
        if (options.held == Held::in_memory) unknown_.push_back(part);
        continue;
      }
      // The caller compares the result with that model, so the commonest rules are worth a try.
      part.rules = data.rules("qwen2_moe");
      for (Rule& rule : part.rules) rule.or_stacked = true;
    }
    const bool is_foreign = options.held == Held::in_files && hub::is_of_other_code(data, config_, held);
    choose(parts, held, is_foreign ? Held::as_on_hub : options.held);
    if (!stackers_.empty() || !renames_if_like_.empty()) {
      for (const Tensor& tensor : options.like) like_.insert(tensor.name);
    }
    study(held);
  }

  [[nodiscard]] std::optional<View> rearranged(const Tensor& tensor) const {
    hub::ViewMaker maker(config_);
    return rearranged(tensor, maker);
  }

  [[nodiscard]] std::optional<View> rearranged(const Tensor& tensor, hub::ViewMaker& maker) const {
    for (const Part& part : unknown_) hub::require_no_sign_of_change(part, tensor, config_);
    if (converters_.empty()) return std::nullopt;
    const auto known = views_.find(tensor.name);
    if (known != views_.end() && known->second.shape() == tensor.shape) return known->second;
    for (const ScopedRule& converter : converters_) {
      if (converter.rule.or_stacked && is_in_like(tensor.name)) continue;
      if (std::optional<View> view = convert(converter, tensor, maker)) return view;
    }
    for (const Rule& stacker : stackers_) {
      if (std::optional<View> view = stack(stacker, tensor)) return view;
    }
    const auto cuts_apart = [&](const ScopedRule& one) {
      return one.rule.stacks() && !one.rule.or_stacked && tensor.name.starts_with(one.prefix);
    };
    if (tensor.name.ends_with(".experts.gate_up_proj") && std::ranges::any_of(converters_, cuts_apart)) {
      fail("the model that {} describes has no stack of experts under that name; is it another model's config?",
           config_.origin());
    }
    return std::nullopt;
  }

  [[nodiscard]] std::string renamed(std::string name) const {
    name = renamed_by(renames_, std::move(name));
    if (renames_if_like_.empty() || like_.contains(name)) return name;
    std::string other = renamed_by(renames_if_like_, name);
    return like_.contains(other) ? other : name;
  }

 private:
  /// Inner parts go first, while names still have the prefixes that they have in memory.
  void choose(const std::vector<Part>& parts, std::span<const Tensor> tensors, Held held) {
    const bool may_differ = held != Held::as_on_hub;
    std::vector<ScopedRule> every_rename;
    std::vector<ScopedRule> last;
    for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
      const bool applies = may_differ && hub::has_held_names(*part, tensors, held);
      for (const Rule& rule : part->rules) {
        const ScopedRule scoped{part->prefix, rule};
        if (rule.or_stacked) {
          // Layers for multi-token prediction have such experts too, and lie outside the part.
          converters_.push_back({"", rule});
          stackers_.push_back(rule);
        } else if (rule.if_like) {
          renames_if_like_.push_back(scoped);
        } else if (rule.last) {
          if (may_differ) last.push_back(scoped);
        } else if (rule.is_rename()) {
          every_rename.push_back(scoped);
          if (applies) renames_.push_back(scoped);
        } else if (applies || (may_differ && (rule.stacks() || rule.hidden_axis))) {
          converters_.push_back(scoped);
        }
      }
    }
    for (ScopedRule& rename : last) {
      rename.prefix = renamed_by(every_rename, rename.prefix);
      renames_.push_back(std::move(rename));
    }
  }

  /// Notes what the converters need of other tensors, and makes their views once for all ranks.
  /// What is wrong with a tensor is said when its view is asked for, since it may be excluded.
  void study(std::span<const Tensor> tensors) {
    std::vector<const Tensor*> found;
    for (const ScopedRule& converter : converters_) {
      for (std::size_t which = 0; which < converter.rule.held.size(); ++which) {
        for (const Tensor& tensor : tensors) {
          if (!converter.find_held(which, tensor.name)) continue;
          if (shapes_.emplace(tensor.name, tensor.shape).second) found.push_back(&tensor);
          if (!converter.rule.hidden_axis) continue;
          static_cast<void>(failure_of([&] {
            if (const auto way = hub::is_transposed(converter.rule, tensor.shape, config_)) transposed_.insert(*way);
          }));
        }
      }
    }
    hub::ViewMaker maker(config_);
    for (const Tensor* tensor : found) {
      static_cast<void>(failure_of([&] {
        if (std::optional<View> view = rearranged(*tensor, maker)) views_.emplace(tensor->name, std::move(*view));
      }));
    }
  }

  [[nodiscard]] bool is_in_like(const std::string& name) const {
    return !like_.empty() && like_.contains(renamed(name));
  }

  [[nodiscard]] std::optional<View> convert(const ScopedRule& converter, const Tensor& tensor,
                                            hub::ViewMaker& maker) const {
    const Rule& rule = converter.rule;
    for (std::size_t which = 0; which < rule.held.size(); ++which) {
      if (rule.stacks() && hub::goes_with_stack(rule.held[which], tensor.name) &&
          tensor.name.starts_with(converter.prefix)) {
        fail("it goes with stacked experts, and reshard knows no hub name for it");
      }
      const std::optional<NamePattern::Match> match = converter.find_held(which, tensor.name);
      if (!match || (rule.hidden_axis && !is_transposed(rule, tensor.shape))) continue;
      std::vector<Shape> shapes;
      for (const NamePattern& pattern : rule.held) {
        const std::string name = pattern.replace(tensor.name, *match);
        if (name != tensor.name && !shapes_.contains(name)) fail("the hub joins it with {}, which is missing", name);
        shapes.push_back(name == tensor.name ? tensor.shape : shapes_.at(name));
      }
      NamePattern::Match numbered = *match;
      numbered.wildcards.emplace_back();
      const hub::NameOf name_of = [&](std::size_t pattern, std::int64_t number) {
        numbered.wildcards.back() = std::to_string(number);
        return renamed(rule.hub.at(pattern).replace(tensor.name, numbered));
      };
      return maker.view_of_held(rule, shapes, which, name_of);
    }
    return std::nullopt;
  }

  [[nodiscard]] bool is_transposed(const Rule& rule, const Shape& shape) const {
    if (const std::optional<bool> own = hub::is_transposed(rule, shape, config_)) return *own;
    if (transposed_.size() == 1) return *transposed_.begin();
    fail(
        "it is square, and transformers 4 and 5 hold it transposed to each other; the experts' other tensors would "
        "tell which this is, but they {}",
        transposed_.empty() ? "are missing" : "disagree");
  }

  /// The rule the other way round, if the model to follow has the stack.
  [[nodiscard]] std::optional<View> stack(const Rule& rule, const Tensor& tensor) const {
    for (std::size_t which = 0; which < rule.hub.size() && !like_.empty(); ++which) {
      const std::optional<NamePattern::Match> match = rule.hub[which].find(tensor.name);
      if (!match) continue;
      const std::string name = rule.held.front().replace(tensor.name, *match);
      if (!is_in_like(name)) break;
      return hub::view_of_expert(rule, tensor.shape, which, match->wildcards.at(0), config_, renamed(name));
    }
    return std::nullopt;
  }

  Config config_;
  std::vector<Part> unknown_;  ///< Those in which a sign of transformers' changes is refused.
  std::vector<ScopedRule> converters_;
  std::vector<Rule> stackers_;
  std::vector<ScopedRule> renames_;
  std::vector<ScopedRule> renames_if_like_;
  std::unordered_set<std::string> like_;
  std::unordered_map<std::string, Shape> shapes_;  ///< Of the tensors that converters apply to.
  std::unordered_map<std::string, View> views_;
  std::set<bool> transposed_;  ///< What the tensors that are not square say.
};

HubForm::HubForm(const Config& config, std::span<const Tensor> held, const HubFormOptions& options)
    : rules_(std::make_shared<Rules>(config, held, options)) {}

std::optional<View> HubForm::rearranged(const Tensor& held) const { return rules_->rearranged(held); }

std::string HubForm::name_of(std::string held) const { return rules_->renamed(std::move(held)); }

}  // namespace reshard
