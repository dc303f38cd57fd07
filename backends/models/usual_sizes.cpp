#include "backends/models/usual_sizes.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <set>

#include <fmt/format.h>

#include "backends/models/config_check.h"
#include "backends/models/hub/name_pattern.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/json.h"
#include "interface/support/text.h"

namespace reshard {
namespace {

using hub::NamePattern;
using Counts = std::set<std::int64_t>;

constexpr std::array kLanguagePrefixes{"model.language_model.", "language_model.model.", "model.text_model.", "model."};
constexpr std::array kVisionStacks{"visual.blocks.",
                                   "vision_tower.encoder.layer.",
                                   "vision_tower.encoder.layers.",
                                   "vision_tower.transformer.layers.",
                                   "vision_model.encoder.layers.",
                                   "vision_model.model.layers.",
                                   "vision_model.transformer.layers."};

bool is_count(const Json& value) { return value.is_number_unsigned() && value.get<std::uint64_t>() < 1U << 30U; }

/// Adds the counts under `key`, in `json` and in the configs within it. Of a list, it adds each and their sum.
void add_counts(const Json& json, const char* key, Counts& counts) {
  for (const auto& item : json.items()) {
    const Json& value = item.value();
    if (value.is_object()) add_counts(value, key, counts);
    if (item.key() != key) continue;
    std::int64_t sum = 0;
    for (const Json& count : value) {
      if (is_count(count)) counts.insert({count.get<std::int64_t>(), sum += count.get<std::int64_t>()});
    }
  }
}

/// A config, or one that is nested in it.
struct Section {
  const Json& json;
  std::string title;

  [[nodiscard]] bool has(const std::string& key) const { return json.contains(key) && !json.at(key).is_null(); }

  /// 0 if there is none. Some architectures have a list under such a key, with a value for each stage.
  [[nodiscard]] std::int64_t count(std::initializer_list<const char*> keys) const {
    for (const char* key : keys) {
      if (json.contains(key) && is_count(json.at(key))) return json.at(key).get<std::int64_t>();
    }
    return 0;
  }

  [[nodiscard]] Counts all_counts(std::initializer_list<const char*> keys) const {
    Counts counts;
    for (const char* key : keys) add_counts(json, key, counts);
    counts.erase(0);
    return counts;
  }

  [[nodiscard]] std::optional<Section> nested(const char* key) const {
    if (!json.contains(key) || !json.at(key).is_object()) return std::nullopt;
    return Section{json.at(key), fmt::format("the {} of {}", key, title)};
  }
};

bool has_axis(const Tensor& tensor, std::int64_t size) { return std::ranges::count(tensor.shape, size) > 0; }

void check_width(const Section& section, std::int64_t width, std::span<const Tensor> tensors) {
  if (width == 0 || std::ranges::any_of(tensors, [&](const Tensor& one) { return has_axis(one, width); })) return;
  fail("{} describes a model of width {}, but no tensor has such an axis", section.title, width);
}

/// If any tensors of so many `axes` have one of `patterns` in their names, one must fit the section's `what`.
template <typename Fits>
void require_fit(const Section& section, std::string_view what, std::span<const Tensor> tensors,
                 std::initializer_list<NamePattern> patterns, std::size_t axes, const Fits& fits) {
  const Tensor* first = nullptr;
  for (const Tensor& tensor : tensors) {
    const auto is_found = [&](const NamePattern& pattern) { return pattern.find(tensor.name).has_value(); };
    if (tensor.shape.size() != axes || std::ranges::none_of(patterns, is_found)) continue;
    if (fits(tensor)) return;
    if (first == nullptr) first = &tensor;
  }
  if (first == nullptr) return;
  fail("{} has shape {}, but {} has {}", first->name, to_string(first->shape), section.title, what);
}

void check_language_model(const Section& text, const std::string& prefix, std::span<const Tensor> tensors) {
  const std::int64_t width = text.count({"hidden_size", "n_embd", "d_model"});
  const std::int64_t vocabulary = text.count({"vocab_size"});
  const std::string stack = prefix + "layers.";
  const std::string norm = prefix + "norm.weight";
  const std::string embedding = prefix + "embed_tokens.weight";
  std::set<std::string_view> layers;
  std::int64_t for_prediction = 0;
  for (const auto& [name, shape] : tensors) {
    if (name == norm && width > 0 && shape != Shape{width}) {
      fail("{} has shape {}, but {} calls for [{}]", name, to_string(shape), text.title, width);
    }
    // More rows are padding, or tokens that the model never predicts.
    if (name == embedding && shape.size() == 2 && shape[0] < vocabulary) {
      fail("{} has {} rows, but {} has a vocab_size of {}", name, shape[0], text.title, vocabulary);
    }
    if (const std::string_view layer = layer_of(name, stack); !layer.empty()) {
      layers.insert(layer);
      if (name.ends_with(".eh_proj.weight")) ++for_prediction;
    }
  }
  check_width(text, width, tensors);

  const std::int64_t wanted = text.count({"num_hidden_layers"});
  const bool may_count_halves = text.count({"num_layers", "n_input_layers"}) > 0;
  if (layers.empty() || wanted == 0 || (may_count_halves && 2 * std::ssize(layers) == wanted)) return;
  // Layers for multi-token prediction follow the others, if they are stored at all.
  const std::int64_t spare = std::max(for_prediction, text.count({"num_nextn_predict_layers"}));
  if (std::ssize(layers) < wanted || std::ssize(layers) - spare > wanted) {
    fail("{} layers are stored, but {} describes a model with {}", layers.size(), text.title, wanted);
  }
}

void check_number_of_experts(const Section& whole, std::string_view model_type, std::span<const Tensor> tensors) {
  Counts allowed = whole.all_counts({"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"});
  if (allowed.empty()) return;
  const std::int64_t usual = *allowed.begin();
  // LongCat saves the experts that compute nothing, and ERNIE has as many again for images.
  for (const std::int64_t idle : whole.all_counts({"zero_expert_num"})) allowed.insert(usual + idle);
  if (model_type.starts_with("ernie4_5_")) allowed.insert(2 * usual);

  constexpr std::string_view kStep = ".experts.";
  std::map<std::string_view, std::int64_t> stored;
  for (const Tensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    const std::size_t at = name.find(kStep);
    if (at == std::string_view::npos) continue;
    const std::string_view rest = name.substr(at + kStep.size());
    const std::optional<int> number = parse_number<int>(rest.substr(0, rest.find('.')));
    if (!number && tensor.shape.size() != 3) continue;
    std::int64_t& count = stored[name.substr(0, at + kStep.size())];
    count = std::max(count, number ? std::int64_t{*number} + 1 : tensor.shape[0]);
  }
  if (stored.empty() || std::ranges::any_of(stored, [&](const auto& one) { return allowed.contains(one.second); }))
    return;
  fail("{} experts are stored as {}*, but {} describes {}", stored.begin()->second, stored.begin()->first, whole.title,
       usual);
}

void check_mlps(const Section& text, const std::string& layers, std::span<const Tensor> tensors) {
  const auto check = [&](const char* key, Counts widths, std::initializer_list<NamePattern> patterns,
                         std::size_t axes) {
    const std::int64_t width = text.count({key});
    if (width == 0) return;
    widths.insert(width);
    // Stacks of experts are published either way round.
    require_fit(text, fmt::format("{} {}", key, width), tensors, patterns, axes, [&](const Tensor& one) {
      return widths.contains(one.shape[axes - 2]) || (axes == 3 && widths.contains(one.shape[2]));
    });
  };
  check("intermediate_size",
        text.all_counts({"dense_intermediate_size", "prefix_dense_intermediate_size", "mlp_intermediate_size"}),
        {NamePattern(layers + "mlp.up_proj.weight")}, 2);
  const char* key = text.has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size";
  const Counts others = text.all_counts({"expert_ffn_hidden_size"});
  check(key, others, {NamePattern(".experts.0.up_proj.weight"), NamePattern(".experts.0.w3.weight")}, 2);
  check(key, others, {NamePattern(".experts.down_proj")}, 3);
}

void check_heads(const Section& text, const std::string& layers, std::span<const Tensor> tensors) {
  // Layers with a sliding window may have other heads, and be the only ones.
  if (text.has("swa_num_key_value_heads") || text.has("kv_lora_rank")) return;
  const auto heads_under = [&](const std::string& key) {
    return text.has(key + "_per_layer") ? 0 : text.count({key.c_str()});
  };
  const std::int64_t heads = heads_under("num_attention_heads");
  const std::int64_t kv_heads = heads_under("num_key_value_heads");
  const std::int64_t size = text.count({"head_dim"});
  const auto matrix = [&](const char* module) {
    return NamePattern(fmt::format("{}self_attn.{}.weight", layers, module));
  };
  if (size > 0 && kv_heads > 0) {
    require_fit(text, fmt::format("num_key_value_heads {} and head_dim {}", kv_heads, size), tensors,
                {matrix("k_proj")}, 2, [&](const Tensor& keys) { return keys.shape[0] == kv_heads * size; });
  }
  if (size > 0 && heads > 0) {
    // Some queries have a gate beside each head.
    require_fit(text, fmt::format("num_attention_heads {} and head_dim {}", heads, size), tensors, {matrix("q_proj")},
                2, [&](const Tensor& one) { return one.shape[0] == heads * size || one.shape[0] == 2 * heads * size; });
  }
  if (size > 0 || heads == 0 || kv_heads == 0) return;
  // A config may leave out a head_dim that is its class's default. The output projection shows it.
  Counts sizes;
  const NamePattern output = matrix("o_proj");
  for (const auto& [name, shape] : tensors) {
    if (shape.size() == 2 && output.find(name)) sizes.insert(shape[1] / heads);
  }
  if (sizes.empty()) return;
  require_fit(text, fmt::format("num_key_value_heads {} and num_attention_heads {}", kv_heads, heads), tensors,
              {matrix("v_proj")}, 2, [&](const Tensor& values) {
                return values.shape[0] % kv_heads == 0 && sizes.contains(values.shape[0] / kv_heads);
              });
}

/// Towers have all kinds of names, so one is missing for certain only if every tensor is a plain language model's.
void require_tower(const Section& vision, const std::string& prefix, std::span<const Tensor> tensors) {
  const std::array starts{prefix + "layers.", prefix + "embed_tokens.", prefix + "norm."};
  const auto is_of_language_model = [&](const Tensor& tensor) {
    return tensor.name.ends_with("lm_head.weight") ||
           std::ranges::any_of(starts, [&](const std::string& start) { return tensor.name.starts_with(start); });
  };
  if (!std::ranges::all_of(tensors, is_of_language_model)) return;
  fail("{} describes a tower, but only a language model is stored; {}", vision.title, kTakeFromBase);
}

void check_vision_tower(const Section& vision, bool is_packed, std::span<const Tensor> tensors) {
  std::map<std::string_view, std::set<std::string_view>> stacks;
  std::string_view root;
  for (const Tensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    for (const std::string_view end : kVisionStacks) {
      const std::size_t at = name.find(end);
      if (at == std::string_view::npos) continue;
      const std::string_view stack = name.substr(0, at + end.size());
      stacks[stack].insert(layer_of(name, stack));
      root = name.substr(0, at + end.find('.') + 1);
    }
  }
  if (stacks.size() != 1) return;
  const auto starting_with = [&](std::string_view start) {
    std::vector<Tensor> found;
    std::ranges::copy_if(tensors, std::back_inserter(found),
                         [&](const Tensor& one) { return one.name.starts_with(start); });
    return found;
  };
  const auto& [stack, layers] = *stacks.begin();
  check_width(vision, vision.count({"embed_dim", "hidden_size"}), starting_with(stack));
  const std::int64_t depth = vision.count({"depth", "num_hidden_layers"});
  // Janus has both keys, and its depth is the projector's.
  if (depth != 0 && std::ssize(layers) != depth && std::ssize(layers) != vision.count({"num_hidden_layers"})) {
    fail("{} layers are stored as {}*, but {} describes {}", layers.size(), stack, vision.title, depth);
  }

  const std::vector<Tensor> tower = starting_with(root);
  if (const std::int64_t patch = vision.count({"patch_size"}); patch > 0) {
    for (const std::size_t axes : {4, 5}) {
      require_fit(vision, fmt::format("patch_size {}", patch), tower, {NamePattern("patch_")}, axes,
                  [&](const Tensor& kernel) { return kernel.shape.back() == patch; });
    }
  }
  if (const std::int64_t width = vision.count({"intermediate_size"}); width > 0 && !is_packed) {
    require_fit(vision, fmt::format("intermediate_size {}", width), tower,
                {NamePattern(".fc1.weight"), NamePattern("_fc1.weight"), NamePattern(".up_proj.weight")}, 2,
                [&](const Tensor& one) { return has_axis(one, width) || has_axis(one, 2 * width); });
  }
}

/// transformers would take the sizes of a whole language model from its defaults.
void require_language_model(const Section& whole, const std::string& prefix, std::span<const Tensor> tensors) {
  for (const auto& item : whole.json.items()) {
    const bool is_of_tower = item.key() == "vision_config" || item.key() == "quantization_config";
    if (item.key() == "hidden_size" || (item.key().ends_with("_config") && item.value().is_object() && !is_of_tower))
      return;
  }
  const std::string stack = prefix + "layers.";
  if (std::ranges::none_of(tensors, [&](const Tensor& tensor) { return tensor.name.starts_with(stack); })) return;
  fail("a language model is stored as {}*, but {} has no text_config; give --config the whole model's", stack,
       whole.title);
}

}  // namespace

void check_usual_sizes(const Config& config, std::span<const Tensor> tensors) {
  const std::string prefix =
      *std::find_if(kLanguagePrefixes.begin(), kLanguagePrefixes.end() - 1, [&](const char* start) {
        return std::ranges::any_of(tensors, [&](const Tensor& tensor) { return tensor.name.starts_with(start); });
      });
  const Section whole{config.json(), config.origin()};
  const Section text = whole.nested("text_config").value_or(whole);
  // Packed weights have other shapes.
  const bool is_packed = whole.has("quantization_config");
  check_language_model(text, prefix, tensors);
  if (const std::optional<Section> vision = whole.nested("vision_config")) {
    if (config.architecture().ends_with("ForConditionalGeneration")) require_tower(*vision, prefix, tensors);
    require_language_model(whole, prefix, tensors);
    check_vision_tower(*vision, is_packed, tensors);
  }
  check_number_of_experts(whole, config.text("model_type"), tensors);
  if (is_packed) return;
  const std::string layers = "^" + prefix + "layers.#.";
  check_mlps(text, layers, tensors);
  check_heads(text, layers, tensors);
}

}  // namespace reshard
