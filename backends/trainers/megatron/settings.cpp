#include "backends/trainers/megatron/settings.h"

#include <array>

#include "interface/support/fail.h"

namespace reshard::megatron {
namespace {

/// A setting, and its effect.
using Unsupported = std::pair<std::string_view, std::string_view>;

constexpr std::array kUnsupported{
    Unsupported{"layernorm_zero_centered_gamma", "each norm is stored less 1"},
    Unsupported{"apply_layernorm_1p", "each norm is stored less 1"},
    Unsupported{"rotary_interleaved", "the rows of each query and key head are in another order"},
    Unsupported{"attention_output_gate", "linear_qkv also holds gates"},
    Unsupported{"moe_mlp_glu_interleave_size", "the experts' gate and up rows may alternate"},
    Unsupported{"moe_shared_expert_glu_interleave_size", "the shared expert's gate and up rows may alternate"},
    Unsupported{"use_mup", "the weights are meant to be scaled as they are used"},
};

}  // namespace

std::optional<std::int64_t> Settings::find(std::string_view name) const {
  const auto found = values.find(name);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

void Settings::require_fit(const Model& model, const Config& config) const {
  for (const auto& [setting, effect] : kUnsupported) {
    if (find(setting).value_or(0) != 0)
      fail("{} sets {}, so {}; reshard does not convert that", origin, setting, effect);
  }
  const auto differs = [&](std::string_view setting, std::int64_t saved, std::int64_t wanted) {
    fail("{} has {} {}, but {} describes a model with {}", origin, setting, saved, config.origin(), wanted);
  };
  const Dimensions& dimensions = model.dimensions();
  for (const auto& [setting, wanted] : {std::pair{"num_layers", dimensions.layers},
                                        {"num_attention_heads", dimensions.heads},
                                        {"num_query_groups", dimensions.kv_heads},
                                        {"num_experts", dimensions.experts},
                                        {"num_moe_experts", dimensions.experts}}) {
    // Latent attention has no groups, whatever was saved.
    if (wanted == 0 && std::string_view(setting) == "num_query_groups") continue;
    if (const auto saved = find(setting); saved && *saved != wanted) differs(setting, *saved, wanted);
  }
  // Real rows would pass for padding. Fewer is usual: a tokenizer is often smaller than its model's table.
  if (const auto saved = find("vocab_size"); saved && *saved > dimensions.vocabulary) {
    differs("vocab_size", *saved, dimensions.vocabulary);
  }
}

}  // namespace reshard::megatron
