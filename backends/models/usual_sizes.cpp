#include "backends/models/usual_sizes.h"

#include <algorithm>
#include <set>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// 0 if there is none. Some architectures have a list under such a key, with a value for each stage.
std::int64_t plain_count(const Config& config, std::initializer_list<const char*> keys) {
  try {
    return config.find_count(keys).value_or(0);
  } catch (const InputError&) {
    return 0;
  }
}

void check_sizes(const Config& config, std::span<const Tensor> tensors) {
  const std::int64_t width = plain_count(config, {"hidden_size", "n_embd", "d_model"});
  const std::int64_t vocabulary = plain_count(config, {"vocab_size"});
  bool has_width = width == 0;
  for (const auto& [name, shape] : tensors) {
    has_width = has_width || std::ranges::find(shape, width) != shape.end();
    if (name == "model.norm.weight" && width > 0 && shape != Shape{width}) {
      fail("{} has shape {}, but {} calls for [{}]", name, to_string(shape), config.origin(), width);
    }
    // More rows are padding, or tokens that the model never predicts.
    if (name == "model.embed_tokens.weight" && shape.size() == 2 && shape[0] < vocabulary) {
      fail("{} has {} rows, but {} has a vocab_size of {}", name, shape[0], config.origin(), vocabulary);
    }
  }
  if (!has_width) fail("{} describes a model of width {}, but no tensor has such an axis", config.origin(), width);
}

void check_layers(const Config& config, std::span<const Tensor> tensors) {
  constexpr std::string_view kLayers = "model.layers.";
  std::set<std::string_view> layers;
  std::int64_t for_prediction = 0;
  for (const Tensor& tensor : tensors) {
    if (!tensor.name.starts_with(kLayers)) continue;
    layers.insert(std::string_view(tensor.name).substr(0, tensor.name.find('.', kLayers.size())));
    if (tensor.name.ends_with(".eh_proj.weight")) ++for_prediction;
  }
  const std::int64_t wanted = plain_count(config, {"num_hidden_layers"});
  // These count a layer's two halves.
  const std::string type = config.text("model_type");
  if (layers.empty() || wanted == 0 || type == "dory" || type == "longcat_flash") return;
  // Layers for multi-token prediction follow the others, if they are stored at all.
  const std::int64_t spare = std::max(for_prediction, plain_count(config, {"num_nextn_predict_layers"}));
  if (std::ssize(layers) < wanted || std::ssize(layers) > wanted + spare) {
    fail("{} layers are stored, but {} describes a model with {}", layers.size(), config.origin(), wanted);
  }
}

}  // namespace

void check_usual_sizes(const Config& config, std::span<const Tensor> tensors) {
  check_sizes(config, tensors);
  check_layers(config, tensors);
}

}  // namespace reshard
