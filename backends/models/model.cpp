#include "backends/models/model.h"

#include <algorithm>
#include <unordered_map>

#include <fmt/format.h>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

// Kimi-K2 has about 70,000 tensors.
constexpr std::int64_t kMaxTensors = std::int64_t{1} << 20;
// DeepSeek-V3 has one. Each takes a copy of the embedding and of the head.
constexpr std::int64_t kMaxMtpLayers = 64;

bool has_role(std::span<const Module> modules, Role role) {
  return std::ranges::find(modules, role, &Module::role) != modules.end();
}

/// Spells a family's table out for one config.
class Expander {
 public:
  Expander(const Family& family, const Config& config, std::int64_t mtp_layers) : family_(family), config_(config) {
    dimensions_.layers = config.size({"num_hidden_layers"});
    dimensions_.mtp_layers = family.mtp ? mtp_layers : 0;
    if (dimensions_.mtp_layers > kMaxMtpLayers) {
      fail("the model of {} is stored with {} MTP layers, and the limit is {}", config.origin(), mtp_layers,
           kMaxMtpLayers);
    }
    dimensions_.vocabulary = config.size({"vocab_size"});
    dimensions_.heads = config.size({"num_attention_heads"});
    dimensions_.tied_head = config.flag("tie_word_embeddings");
    if (has_role(family.attention, Role::k)) {
      dimensions_.kv_heads = config.find_count({"num_key_value_heads"}).value_or(dimensions_.heads);
      if (dimensions_.kv_heads == 0 || dimensions_.heads % dimensions_.kv_heads != 0) {
        fail("{}: {} query heads do not form groups around {} KV heads", config.origin(), dimensions_.heads,
             dimensions_.kv_heads);
      }
    }
    // Qwen's mixtures take 0 experts to mean that every layer is dense.
    const bool dense = !family.mlp.empty() && config.find_count({"num_experts", "num_local_experts"}) == 0;
    if (!family.mixture.empty() && !dense) {
      dimensions_.experts = config.size({"num_experts", "num_local_experts", "n_routed_experts"});
    }
    if (const std::int64_t layers = dimensions_.layers + dimensions_.mtp_layers;
        layers * (3 * dimensions_.experts + 20) > kMaxTensors) {
      fail("{}: {} layers of {} experts exceed the limit of {} tensors", config.origin(), layers, dimensions_.experts,
           kMaxTensors);
    }
  }

  [[nodiscard]] const Dimensions& dimensions() const { return dimensions_; }

  void add_module(const std::string& name, Slot slot, std::vector<Weight>& weights, bool bias = false) {
    auto [entry, is_new] = shapes_.try_emplace(slot.role);
    if (is_new) entry->second = shape(slot.role);
    const Shape& dims = entry->second;
    if (within(config_.origin(), [&] { return element_count(dims); }) == 0) return;
    weights.push_back({{slot.role == Role::router_bias ? name : name + ".weight", dims}, slot});
    slot.bias = bias;
    if (slot.bias) weights.push_back({{name + ".bias", {dims.front()}}, slot});
  }

  void add_layer(int layer, std::vector<Weight>& weights) {
    for (const auto* modules :
         {&family_.attention, has_experts(layer) ? &family_.mixture : &family_.mlp, &family_.norms}) {
      // A run of expert modules repeats, whole, for each expert.
      for (auto first = modules->begin(); first != modules->end();) {
        const bool routed = is_routed_expert(first->role);
        const auto last =
            std::find_if(first, modules->end(), [&](const Module& m) { return is_routed_expert(m.role) != routed; });
        for (int expert = 0; expert < (routed ? dimensions_.experts : 1); ++expert) {
          for (const Module& module : std::span(first, last)) {
            if (!holds(module.present)) continue;
            add_module(fmt::format("model.layers.{}.{}", layer, fmt::format(fmt::runtime(module.name), expert)),
                       {module.role, layer, routed ? expert : Slot::kNone}, weights, holds(module.bias));
          }
        }
        first = last;
      }
    }
    if (layer < dimensions_.layers) return;
    for (const auto& [name, role] : {std::pair{"enorm", Role::mtp_embedding_norm},
                                     {"hnorm", Role::mtp_hidden_norm},
                                     {"eh_proj", Role::mtp_projection},
                                     {"shared_head.norm", Role::mtp_final_norm}}) {
      add_module(fmt::format("model.layers.{}.{}", layer, name), {role, layer}, weights);
    }
  }

 private:
  [[nodiscard]] bool holds(const Condition& condition) const {
    const auto* flag = std::get_if<std::string>(&condition);
    return flag == nullptr ? std::get<bool>(condition) : config_.flag(flag->c_str());
  }

  [[nodiscard]] bool has_experts(int layer) const {
    if (family_.mlp.empty()) return true;
    const std::vector<std::int64_t> dense = config_.counts("mlp_only_layers");
    const auto period = [&](const char* key) { return config_.find_count({key}) ? config_.size({key}) : 1; };
    return dimensions_.experts > 0 && std::ranges::find(dense, layer) == dense.end() &&
           layer >= config_.find_count({"first_k_dense_replace"}).value_or(0) &&
           (layer + 1) % period("decoder_sparse_step") == 0 && layer % period("moe_layer_freq") == 0;
  }

  /// A shape without elements means that this config leaves the module out.
  [[nodiscard]] Shape shape(Role role) const {
    const auto size = [&](const char* key) { return config_.size({key}); };
    const auto optional = [&](const char* key) { return config_.find_count({key}).value_or(0); };
    const auto expert_width = [&] { return config_.size({"moe_intermediate_size", "intermediate_size"}); };
    const auto shared_width = [&] {
      const std::optional<std::int64_t> experts = config_.find_count({"n_shared_experts"});
      return experts ? *experts * expert_width() : optional("shared_expert_intermediate_size");
    };
    const auto latent_queries = [&] {
      return dimensions_.heads * (size("qk_nope_head_dim") + size("qk_rope_head_dim"));
    };
    const std::int64_t hidden = size("hidden_size");
    const bool latent = dimensions_.kv_heads == 0;
    const std::int64_t head_size = config_.find_count({"head_dim"}).value_or(hidden / dimensions_.heads);
    if (!latent && head_size == 0) fail("{}: the head size is 0", config_.origin());

    switch (role) {
      using enum Role;
      case embedding:
      case head:
        return {dimensions_.vocabulary, hidden};
      case final_norm:
      case input_norm:
      case post_attention_norm:
      case mtp_embedding_norm:
      case mtp_hidden_norm:
      case mtp_final_norm:
        return {hidden};
      case mtp_projection:
        return {hidden, 2 * hidden};
      case q:
        if (latent) return {optional("q_lora_rank") > 0 ? 0 : latent_queries(), hidden};
        return {dimensions_.heads * head_size, hidden};
      case k:
      case v:
        return {dimensions_.kv_heads * head_size, hidden};
      case o:
        return {hidden, dimensions_.heads * (latent ? size("v_head_dim") : head_size)};
      case q_norm:
      case k_norm:
        return {head_size};
      case q_down:
        return {optional("q_lora_rank"), hidden};
      case q_down_norm:
        return {optional("q_lora_rank")};
      case q_up:
        return {latent_queries(), optional("q_lora_rank")};
      case kv_down:
        return {size("kv_lora_rank") + size("qk_rope_head_dim"), hidden};
      case kv_down_norm:
        return {size("kv_lora_rank")};
      case kv_up:
        return {dimensions_.heads * (size("qk_nope_head_dim") + size("v_head_dim")), size("kv_lora_rank")};
      case gate:
      case up:
        return {size("intermediate_size"), hidden};
      case down:
        return {hidden, size("intermediate_size")};
      case router:
        return {dimensions_.experts, hidden};
      case router_bias:
        return {dimensions_.experts};
      case expert_gate:
      case expert_up:
        return {expert_width(), hidden};
      case expert_down:
        return {hidden, expert_width()};
      case shared_gate:
      case shared_up:
        return {shared_width(), hidden};
      case shared_down:
        return {hidden, shared_width()};
      case shared_scale:
        return {1, hidden};
    }
    return {0};
  }

  const Family& family_;
  const Config& config_;
  Dimensions dimensions_;
  std::map<Role, Shape> shapes_;
};

}  // namespace

const Family* find_family(const Config& config) {
  const std::string model_type = config.text("model_type");
  const std::span<const Family> table = families();
  const auto family = model_type.empty() ? std::ranges::find(table, config.text("architectures"), &Family::architecture)
                                         : std::ranges::find(table, model_type, &Family::model_type);
  return family == table.end() ? nullptr : &*family;
}

const Family* find_language_model(const Config& config) {
  const std::string architecture = config.text("architectures");
  return architecture.empty() || architecture.ends_with("ForCausalLM") ? find_family(config) : nullptr;
}

bool ties_head(const Config& config) {
  const Family* family = find_family(config);
  return (family == nullptr ? config : config.with_defaults(family->defaults)).flag("tie_word_embeddings");
}

Model::Model(const Config& config, std::int64_t mtp_layers) : family_(find_family(config)) {
  if (family_ == nullptr) {
    std::vector<std::string_view> known;
    for (const Family& family : families()) known.push_back(family.model_type);
    fail("{}: the model_type is '{}', and this needs one of {}, or a family from RESHARD_FAMILIES", config.origin(),
         config.text("model_type"), fmt::join(known, ", "));
  }
  const Config completed = config.with_defaults(family_->defaults);
  Expander expander(*family_, completed, mtp_layers);
  dimensions_ = expander.dimensions();
  expander.add_module("model.embed_tokens", {Role::embedding}, weights_);
  for (int layer = 0; layer < dimensions_.layers + dimensions_.mtp_layers; ++layer) {
    layer_starts_.push_back(weights_.size());
    expander.add_layer(layer, weights_);
  }
  layer_starts_.push_back(weights_.size());
  expander.add_module("model.norm", {Role::final_norm}, weights_);
  if (!dimensions_.tied_head) expander.add_module("lm_head", {Role::head}, weights_);

  for (std::size_t place = 0; place < weights_.size(); ++place) places_.emplace(weights_[place].slot, place);
  set_dtype(config.dtype().value_or(DType::bf16));
}

void Model::set_dtype(DType dtype) {
  for (Weight& weight : weights_) {
    if (weight.slot.role == Role::router_bias) {
      weight.dtype = DType::f32;
    } else if (dtype != DType::f8_e4m3 || is_quantizable(weight.slot)) {
      weight.dtype = dtype;
    } else if (weight.dtype != DType::f16) {
      weight.dtype = DType::bf16;
    }
  }
}

void Model::adopt_types(const Layout& layout, std::optional<DType> only) {
  const std::vector<DType> types = stored_types(layout);
  std::unordered_map<std::string_view, DType> by_name;
  for (std::size_t tensor = 0; tensor < types.size(); ++tensor) by_name[layout.tensors()[tensor].name] = types[tensor];
  for (Weight& weight : weights_) {
    const auto found = by_name.find(weight.tensor.name);
    if (found == by_name.end() || weight.slot.role == Role::router_bias) continue;
    if (!only || found->second == only) weight.dtype = found->second;
  }
}

std::span<const Weight> Model::weights_of_layer(int layer) const {
  return weights().subspan(layer_starts_.at(layer), layer_starts_.at(layer + 1) - layer_starts_.at(layer));
}

const Weight* Model::find(Slot slot) const {
  if (slot.role == Role::head && dimensions_.tied_head) slot.role = Role::embedding;
  const auto place = places_.find(slot);
  return place == places_.end() ? nullptr : &weights_[place->second];
}

const Weight& Model::at(const Slot& slot) const {
  const Weight* weight = find(slot);
  if (weight == nullptr)
    fail("the model has no tensor of role {} in layer {}", static_cast<int>(slot.role), slot.layer);
  return *weight;
}

DType common_dtype(std::span<const Weight* const> weights) {
  const Weight& first = *weights.front();
  DType common = first.dtype;
  for (const Weight* weight : weights) {
    if (!can_deliver(weight->dtype, first.dtype)) {
      fail("{} is {} and {} is {}, so they cannot share a buffer", first.tensor.name, to_string(first.dtype),
           weight->tensor.name, to_string(weight->dtype));
    }
    if (weight->dtype != common) common = DType::f32;
  }
  return common;
}

std::vector<Tensor> tensors_of(std::span<const Weight* const> weights) {
  std::vector<Tensor> tensors;
  for (const Weight* weight : weights) tensors.push_back(weight->tensor);
  return tensors;
}

}  // namespace reshard
