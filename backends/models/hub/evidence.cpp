#include "backends/models/hub/evidence.h"

#include <algorithm>

#include "backends/models/family.h"
#include "interface/layout/geometry.h"
#include "interface/support/text.h"

namespace reshard::hub {
namespace {

/// Finds `pattern`, unless it is within one of `others`.
std::optional<NamePattern::Match> find_outside(const NamePattern& pattern, std::span<const NamePattern> others,
                                               std::string_view name) {
  std::optional<NamePattern::Match> match = pattern.find(name);
  const auto surrounds = [&](const NamePattern& other) {
    const std::optional<NamePattern::Match> around = other.find(name);
    return around && around->covers(*match) && !match->covers(*around);
  };
  return match && std::ranges::any_of(others, surrounds) ? std::nullopt : match;
}

bool has_stacks(const Part& part, std::span<const Tensor> tensors) {
  return std::ranges::any_of(part.rules, [&](const Rule& rule) {
    const auto is_held = [&](const Tensor& tensor) { return find_held(rule, 0, tensor.name).has_value(); };
    return (rule.stacks() || rule.hidden_axis) && std::ranges::any_of(tensors, is_held);
  });
}

}  // namespace

std::optional<NamePattern::Match> find_held(const Rule& rule, std::size_t which, std::string_view name) {
  return find_outside(rule.held[which], rule.hub, name);
}

bool has_held_names(const Part& part, std::span<const Tensor> tensors, Held held) {
  const auto is_found = [&](const NamePattern& pattern, std::span<const NamePattern> others) {
    return std::ranges::any_of(tensors, [&](const Tensor& tensor) {
      const std::string_view name = tensor.name;
      return name.starts_with(part.prefix) && find_outside(pattern, others, name.substr(part.prefix.size()));
    });
  };
  // Stacks are cut apart in any case, so most models need no vote.
  if (std::ranges::all_of(part.rules, &Rule::stacks)) return true;
  int votes = 0;
  for (const Rule& rule : part.rules) {
    if (rule.last || rule.if_like) continue;
    const bool in_memory = is_found(rule.held.front(), rule.hub);
    // No model is published with such stacks and names to undo.
    if (in_memory && rule.stacks()) return true;
    votes += static_cast<int>(in_memory) - static_cast<int>(is_found(rule.hub.front(), rule.held));
  }
  return votes > 0 || (votes == 0 && held == Held::in_memory);
}

std::optional<bool> is_transposed(const Rule& rule, const Shape& shape, const Config& config) {
  const Config text = text_config_of(config);
  const std::int64_t width = text.size({"hidden_size"});
  if (shape.size() != 3 || (shape[1] != width && shape[2] != width)) {
    fail("it has the shape {}, but {} has a hidden_size of {}", to_string(shape), text.origin(), width);
  }
  if (shape[1] == shape[2]) return std::nullopt;
  return shape.at(*rule.hidden_axis) == width;
}

bool goes_with_stack(const NamePattern& stack, std::string_view name) {
  const std::size_t at = name.find(stack.text());
  return at != std::string_view::npos && at + stack.text().size() < name.size();
}

bool is_of_other_code(const Data& data, const Config& config, std::span<const Tensor> tensors) {
  const Json entry = data.model(model_type_of(config));
  const std::string named = config.architecture();
  if (named.empty() || !entry.contains("classes") || find_language_model(config) != nullptr) return false;
  const Json& classes = entry.at("classes");
  return std::find(classes.begin(), classes.end(), named) == classes.end() &&
         std::ranges::none_of(data.parts(config), [&](const Part& part) { return has_stacks(part, tensors); });
}

void require_no_sign_of_change(const Part& part, const Tensor& tensor, const Config& config) {
  std::string_view name = tensor.name;
  if (!take_prefix(name, part.prefix)) return;
  const char* sign = nullptr;
  if (name.starts_with("model.language_model.")) sign = "it lies under model.language_model";
  if (tensor.shape.size() == 3 && name.find("experts.") != std::string_view::npos) sign = "it is a stack of experts";
  if (sign == nullptr) return;
  fail(
      "{}, as in transformers' memory, and reshard does not know how the hub has the model_type '{}' of {}; convert it "
      "with --like the published model, or save it with save_pretrained",
      sign, *part.unknown_type, config.origin());
}

}  // namespace reshard::hub
