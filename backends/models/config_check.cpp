#include "backends/models/config_check.h"

#include <algorithm>
#include <memory>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// What comes before the first number in a name, such as "model.layers.". It is empty if there is none.
std::string_view stack_of(std::string_view name) {
  for (std::size_t end = name.find('.') + 1; end > 0; end = name.find('.', end) + 1) {
    if (!layer_of(name, name.substr(0, end)).empty()) return name.substr(0, end);
  }
  return {};
}

/// The language model is the head, and the module that has the embedding. Those two are the vocabularies.
bool is_beside_language_model(const Model& model, const Weight& weight) {
  const auto embedding = std::ranges::find_if(model.weights(), &Weight::padded);
  if (weight.padded || embedding == model.weights().end()) return false;
  const std::string_view name = embedding->tensor.name;
  const std::string_view table = name.substr(0, name.rfind('.'));
  return !weight.tensor.name.starts_with(table.substr(0, table.rfind('.') + 1));
}

}  // namespace

std::string_view layer_of(std::string_view name, std::string_view stack) {
  if (!name.starts_with(stack)) return {};
  const std::size_t end = name.find_first_not_of("0123456789", stack.size());
  return end > stack.size() && end < name.size() && name[end] == '.' ? name.substr(0, end + 1) : "";
}

Variant variant_of(std::span<const Tensor> tensors) {
  const auto names = std::make_shared<std::unordered_set<std::string>>(tensors.size());
  for (const Tensor& tensor : tensors) names->insert(tensor.name);
  return {.stored = [names](const std::string& name) { return names->contains(name); }};
}

void check_weights(const Model& model, std::span<const Tensor> tensors, const std::set<std::string>& left_out) {
  const std::string& origin = model.config().origin();
  std::unordered_map<std::string_view, const Shape*> shapes;
  for (const Tensor& tensor : tensors) shapes.emplace(tensor.name, &tensor.shape);
  bool is_whole = true;
  for (const Weight& weight : model.weights()) {
    const auto& [name, shape] = weight.tensor;
    const auto stored = shapes.find(name);
    if (stored == shapes.end() && is_beside_language_model(model, weight)) {
      if (!left_out.contains(name)) fail("{} is missing, and {} calls for it; {}", name, origin, kTakeFromBase);
      is_whole = false;
      continue;
    }
    if (stored == shapes.end()) fail("{} is missing, and {} calls for it", name, origin);
    if (*stored->second != shape) {
      fail("{} has shape {}, but {} calls for {}{}", name, to_string(*stored->second), origin, to_string(shape),
           weight.padded ? "; if the run added tokens, give --config one with its vocab_size" : "");
    }
  }
  if (is_whole && tensors.size() == model.weights().size()) return;

  // Much may lie beside a model's own tensors: a value head, scales, a layer for multi-token prediction.
  // But a weight or a bias in any other layer, or in any other of its numbered modules, shows that the config is
  // another model's.
  std::set<std::string_view> stacks;
  for (const Weight& weight : model.weights()) {
    if (weight.expert <= 0) stacks.insert(stack_of(weight.tensor.name));
  }
  stacks.erase("");
  for (const auto& [name, shape] : tensors) {
    if (!(name.ends_with(".weight") || name.ends_with(".bias")) || model.find(name) != nullptr) continue;
    const std::string_view stack = stack_of(name);
    // transformers saves an empty shared expert where the config has none.
    if (!stacks.contains(stack) || element_count(shape) == 0) continue;
    if (shapes.contains(std::string(layer_of(name, stack)) + "eh_proj.weight")) continue;
    fail("{} is stored, but the model that {} describes has no such tensor", name, origin);
  }
}

}  // namespace reshard
