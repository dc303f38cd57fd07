#include "backends/models/config_check.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

constexpr std::array kLanguagePrefixes{"model.language_model.", "language_model.model.", "model.text_model.", "model."};
constexpr std::array kVisionStacks{"visual.blocks.",
                                   "vision_tower.encoder.layer.",
                                   "vision_tower.encoder.layers.",
                                   "vision_tower.transformer.layers.",
                                   "vision_model.encoder.layers.",
                                   "vision_model.model.layers.",
                                   "vision_model.transformer.layers."};
constexpr std::string_view kTakeFromBase = "convert with --like the base model, and --dropped copy or --dropped omit";

/// "model.layers.3." of a name in that layer, if `stack` is "model.layers.". Otherwise it is empty.
std::string_view layer_of(std::string_view name, std::string_view stack) {
  if (!name.starts_with(stack)) return {};
  const std::size_t end = name.find_first_not_of("0123456789", stack.size());
  return end > stack.size() && end < name.size() && name[end] == '.' ? name.substr(0, end + 1) : "";
}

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

/// A config, or one that is nested in it.
struct Section {
  const Json& json;
  std::string title;

  /// 0 if there is none. Some architectures have a list under such a key, with a value for each stage.
  [[nodiscard]] std::int64_t count(std::initializer_list<const char*> keys) const {
    for (const char* key : keys) {
      if (json.contains(key) && json.at(key).is_number_unsigned()) return json.at(key).get<std::int64_t>();
    }
    return 0;
  }
};

std::optional<Section> section_of(const Config& config, const char* key) {
  if (!config.json().contains(key) || !config.json().at(key).is_object()) return std::nullopt;
  return Section{config.json().at(key), fmt::format("the {} of {}", key, config.origin())};
}

void check_width(const Section& section, std::int64_t width, std::span<const Tensor> tensors) {
  const auto has_width = [&](const Tensor& tensor) { return std::ranges::count(tensor.shape, width) > 0; };
  if (width == 0 || std::ranges::any_of(tensors, has_width)) return;
  fail("{} describes a model of width {}, but no tensor has such an axis", section.title, width);
}

void check_language_model(const Section& section, const std::string& prefix, std::span<const Tensor> tensors) {
  const std::int64_t width = section.count({"hidden_size", "n_embd", "d_model"});
  const std::int64_t vocabulary = section.count({"vocab_size"});
  const std::string stack = prefix + "layers.";
  const std::string norm = prefix + "norm.weight";
  const std::string embedding = prefix + "embed_tokens.weight";
  std::set<std::string_view> layers;
  std::int64_t for_prediction = 0;
  for (const auto& [name, shape] : tensors) {
    if (name == norm && width > 0 && shape != Shape{width}) {
      fail("{} has shape {}, but {} calls for [{}]", name, to_string(shape), section.title, width);
    }
    // More rows are padding, or tokens that the model never predicts.
    if (name == embedding && shape.size() == 2 && shape[0] < vocabulary) {
      fail("{} has {} rows, but {} has a vocab_size of {}", name, shape[0], section.title, vocabulary);
    }
    if (const std::string_view layer = layer_of(name, stack); !layer.empty()) {
      layers.insert(layer);
      if (name.ends_with(".eh_proj.weight")) ++for_prediction;
    }
  }
  check_width(section, width, tensors);

  const std::int64_t wanted = section.count({"num_hidden_layers"});
  const bool may_count_halves = section.count({"num_layers", "n_input_layers"}) > 0;
  if (layers.empty() || wanted == 0 || (may_count_halves && 2 * std::ssize(layers) == wanted)) return;
  // Layers for multi-token prediction follow the others, if they are stored at all.
  const std::int64_t spare = std::max(for_prediction, section.count({"num_nextn_predict_layers"}));
  if (std::ssize(layers) < wanted || std::ssize(layers) - spare > wanted) {
    fail("{} layers are stored, but {} describes a model with {}", layers.size(), section.title, wanted);
  }
}

/// Towers have all kinds of names, so one is missing for certain only if every tensor is a plain language model's.
void require_tower(const Section& section, const std::string& prefix, std::span<const Tensor> tensors) {
  const std::array starts{prefix + "layers.", prefix + "embed_tokens.", prefix + "norm."};
  const auto is_of_language_model = [&](const Tensor& tensor) {
    return tensor.name.ends_with("lm_head.weight") ||
           std::ranges::any_of(starts, [&](const std::string& start) { return tensor.name.starts_with(start); });
  };
  if (!std::ranges::all_of(tensors, is_of_language_model)) return;
  fail("{} describes a tower, but only a language model is stored; {}", section.title, kTakeFromBase);
}

void check_vision_tower(const Section& section, std::span<const Tensor> tensors) {
  std::map<std::string_view, std::set<std::string_view>> stacks;
  std::vector<Tensor> of_tower;
  for (const Tensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    for (const std::string_view end : kVisionStacks) {
      const std::size_t at = name.find(end);
      if (at == std::string_view::npos) continue;
      const std::string_view stack = name.substr(0, at + end.size());
      stacks[stack].insert(layer_of(name, stack));
      of_tower.push_back(tensor);
    }
  }
  if (stacks.size() != 1) return;
  check_width(section, section.count({"embed_dim", "hidden_size"}), of_tower);
  const auto& [stack, layers] = *stacks.begin();
  const std::int64_t wanted = section.count({"depth", "num_hidden_layers"});
  // Janus has both keys, and its depth is the projector's.
  if (wanted == 0 || std::ssize(layers) == wanted || std::ssize(layers) == section.count({"num_hidden_layers"})) return;
  fail("{} layers are stored as {}*, but {} describes {}", layers.size(), stack, section.title, wanted);
}

}  // namespace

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
    if (stored == shapes.end()) {
      // Trainers save a critic with the config of the language model that it started from.
      const bool is_classifier = name == "lm_head.weight" && shapes.contains("score.weight");
      fail("{} is missing, and {} calls for it{}", name, origin,
           is_classifier
               ? "; for a critic or a reward model, give --config one whose 'architectures' names a classifier"
               : "");
    }
    if (*stored->second != shape) {
      fail("{} has shape {}, but {} calls for {}", name, to_string(*stored->second), origin, to_string(shape));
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

void check_usual_sizes(const Config& config, std::span<const Tensor> tensors) {
  const auto* prefix = std::find_if(kLanguagePrefixes.begin(), kLanguagePrefixes.end() - 1, [&](const char* start) {
    return std::ranges::any_of(tensors, [&](const Tensor& tensor) { return tensor.name.starts_with(start); });
  });
  const std::optional<Section> text = section_of(config, "text_config");
  check_language_model(text ? *text : Section{config.json(), config.origin()}, *prefix, tensors);
  const std::optional<Section> vision = section_of(config, "vision_config");
  if (!vision) return;
  if (config.text("architectures").ends_with("ForConditionalGeneration")) require_tower(*vision, *prefix, tensors);
  check_vision_tower(*vision, tensors);
}

}  // namespace reshard
