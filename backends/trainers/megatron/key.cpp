#include "backends/trainers/megatron/key.h"

#include <algorithm>
#include <array>
#include <utility>

#include "interface/support/text.h"

namespace reshard::megatron {
namespace {

// TransformerEngine folds a norm into the linear layer that follows it.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kFusedNorms{{
    {"self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"},
    {"mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"},
    {"self_attention.linear_q_up_proj.layer_norm_weight", "self_attention.q_layernorm.weight"},
    {"self_attention.linear_kv_up_proj.layer_norm_weight", "self_attention.kv_layernorm.weight"},
}};

/// Slot::kNone unless all of `text` is a number.
int number(std::string_view text) { return std::max(parse_number<int>(text).value_or(Slot::kNone), Slot::kNone); }

/// Takes a number and its dot off the front, if they are there.
int take_number(std::string_view& text) {
  const std::size_t dot = text.find('.');
  const int value = dot == std::string_view::npos ? Slot::kNone : number(text.substr(0, dot));
  if (value != Slot::kNone) text.remove_prefix(dot + 1);
  return value;
}

void take_expert(std::string_view& text, Key& key) {
  if (text == "weight1" || text == "weight2") {
    key.form = Key::Form::grouped;
    text = text == "weight1" ? "linear_fc1.weight" : "linear_fc2.weight";
  } else if (take_prefix(text, "local_experts.") || take_prefix(text, "experts.")) {
    key.expert = take_number(text);
  } else {
    // TransformerEngine numbers the parameters of one module: weight0, weight1 and so on.
    const std::size_t digits = text.find_last_not_of("0123456789") + 1;
    key.expert = number(text.substr(digits));
    text = text.substr(0, digits);
  }
}

}  // namespace

Key Key::parse(std::string_view text) {
  Key key;
  while (take_prefix(text, "module.") || take_prefix(text, "model.")) {
  }
  key.in_layer = take_prefix(text, "decoder.layers.");
  if (key.in_layer) key.layer = take_number(text);
  if (std::string_view rest = text; !key.in_layer && take_prefix(rest, "mtp.layers.")) {
    key.mtp_layer = take_number(rest);
    // Distributed checkpoints, and releases up to 0.16, have the second name.
    if (!take_prefix(rest, "mtp_model_layer.")) take_prefix(rest, "transformer_layer.");
    if (key.mtp_layer != Slot::kNone) text = rest;
  }
  key.in_expert = (key.in_layer || key.mtp_layer != Slot::kNone) && take_prefix(text, "mlp.experts.");
  if (key.in_expert) take_expert(text, key);

  if (text.find("linear_fc1.") != std::string_view::npos && (text.ends_with("_w") || text.ends_with("_v"))) {
    key.form = text.ends_with("_w") ? Form::gate_half : Form::up_half;
    text.remove_suffix(2);
  }
  for (const auto& [fused, local] : kFusedNorms) {
    if (text == fused) text = local;
  }
  key.name = text;
  return key;
}

}  // namespace reshard::megatron
