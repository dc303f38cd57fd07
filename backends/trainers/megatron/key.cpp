#include "backends/trainers/megatron/key.h"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/format.h>

#include "interface/support/text.h"

namespace reshard::megatron {
namespace {

constexpr std::string_view kMtpLayers = "mtp.layers.";
constexpr std::string_view kExpertsModule = ".mlp.experts.";
constexpr std::string_view kExperts = ".mlp.experts.local_experts.";

constexpr std::array kLanguageModules{"embedding.", "decoder.", "mtp.", "output_layer.", "per_layer_"};

constexpr std::array<std::pair<std::string_view, std::string_view>, 8> kOtherNames{{
    // TransformerEngine folds a norm into the linear layer that follows it.
    {".self_attention.linear_qkv.layer_norm_", ".input_layernorm."},
    {".self_attention.in_proj.layer_norm_", ".input_layernorm."},
    {".mixer.in_proj.layer_norm_", ".norm."},
    {".mlp.linear_fc1.layer_norm_", ".pre_mlp_layernorm."},
    {".self_attention.linear_q_up_proj.layer_norm_", ".self_attention.q_layernorm."},
    {".self_attention.linear_kv_up_proj.layer_norm_", ".self_attention.kv_layernorm."},
    // Newer releases have no module for Mamba's convolution.
    {".mixer.conv1d_", ".mixer.conv1d."},
    // A tower that transformers builds has one module more in older releases.
    {"vision_tower.vision_model.", "vision_tower."},
}};

bool replace_first(std::string& text, std::string_view old, std::string_view with) {
  const std::size_t position = text.find(old);
  if (position != std::string::npos) text.replace(position, old.size(), with);
  return position != std::string::npos;
}

void set_number_at(std::string& name, std::size_t position, std::int64_t number) {
  const std::size_t length = number_at(name, position) ? name.find('.', position) + 1 - position : 0;
  name.replace(position, length, fmt::format("{}.", number));
}

/// What follows kExperts, for `text` that follows kExpertsModule.
std::string within_experts(std::string_view text) {
  if (take_prefix(text, "local_experts.") || take_prefix(text, "experts.")) return std::string(text);
  // TransformerEngine numbers the parameters of one module: weight0, weight1 and so on.
  const std::size_t digits = text.find_last_not_of("0123456789") + 1;
  return digits == text.size() ? std::string(text) : fmt::format("{}.{}", text.substr(digits), text.substr(0, digits));
}

}  // namespace

Key Key::parse(std::string_view text) {
  while (take_prefix(text, "module.") || take_prefix(text, "model.")) {
  }
  Key key;
  key.in_language_model = take_prefix(text, kLanguageModel) ||
                          std::ranges::any_of(kLanguageModules, [&](const char* one) { return text.starts_with(one); });
  key.name = text;
  if (const std::size_t position = text.find(kExpertsModule); position != std::string_view::npos) {
    std::string_view rest = text.substr(position + kExpertsModule.size());
    key.grouped = rest == "weight1" || rest == "weight2";
    if (key.grouped) rest = rest == "weight1" ? "linear_fc1.weight" : "linear_fc2.weight";
    key.name.resize(position);
    key.name.append(kExperts).append(within_experts(rest));
  }
  // Distributed checkpoints, and releases up to 0.16, have the first name.
  if (key.name.starts_with(kMtpLayers)) replace_first(key.name, ".transformer_layer.", ".mtp_model_layer.");
  return key;
}

bool Key::in_expert() const { return name.find(kExperts) != std::string::npos; }

std::optional<int> Key::layer() const { return in_layer() ? number_at(name, kLayers.size()) : std::nullopt; }

std::optional<int> Key::mtp_layer() const {
  return name.starts_with(kMtpLayers) ? number_at(name, kMtpLayers.size()) : std::nullopt;
}

std::optional<int> Key::expert() const {
  const std::size_t position = name.find(kExperts);
  return position == std::string::npos ? std::nullopt : number_at(name, position + kExperts.size());
}

void Key::set_layer(std::int64_t number) { set_number_at(name, kLayers.size(), number); }

void Key::set_expert(std::int64_t number) { set_number_at(name, name.find(kExperts) + kExperts.size(), number); }

std::optional<int> number_at(std::string_view name, std::size_t position) {
  if (position >= name.size() || name[position] < '0' || name[position] > '9') return std::nullopt;
  const std::size_t dot = name.find('.', position);
  return dot == std::string_view::npos ? std::nullopt : parse_number<int>(name.substr(position, dot - position));
}

std::string local_spec_name(std::string name) {
  for (const auto& [other, local] : kOtherNames) {
    if (replace_first(name, other, local)) break;
  }
  return name;
}

}  // namespace reshard::megatron
