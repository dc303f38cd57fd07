#include "backends/checkpoints/hub_names.h"

#include <algorithm>
#include <array>

#include "backends/models/fusions.h"
#include "backends/models/model.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/text.h"

namespace reshard::checkpoints {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::int64_t kMaxExperts = std::int64_t{1} << 16;

bool has(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }

bool is_derived(std::string_view name) {
  return name.ends_with(".inv_freq") || name.ends_with("rotary_emb.cos_cached") ||
         name.ends_with("rotary_emb.sin_cached");
}

/// Removes each whole step `wrapper` from a dotted name.
void remove_step(std::string& name, std::string_view wrapper) {
  if (!has(name, wrapper)) return;
  std::string kept;
  for (std::string_view rest = name; !rest.empty();) {
    const std::size_t dot = rest.find('.');
    const std::string_view step = rest.substr(0, dot == std::string_view::npos ? dot : dot + 1);
    if (step != wrapper) kept += step;
    rest.remove_prefix(step.size());
  }
  name = std::move(kept);
}

/// Strips what torch.compile, FSDP, activation checkpointing, DDP, TRL's value head and PEFT put into a name.
/// Returns whether PEFT was among them.
bool unwrap(std::string& name) {
  for (const char* wrapper : {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
    remove_step(name, wrapper);
  }
  std::string_view rest = name;
  while (take_prefix(rest, "module.") || take_prefix(rest, "pretrained_model.")) {
  }
  const bool peft = take_prefix(rest, kPeftPrefix);
  name.erase(0, name.size() - rest.size());
  return peft;
}

// We have no table for these, but transformers 5 stacks their experts and changes no other name, as for Qwen3-MoE.
constexpr std::array kNamedLikeQwen{"afmoe", "beam",       "cohere2_moe",   "deepseek_v2", "deepseek_v32",
                                    "dots1", "flex_olmo",  "glm4_moe_lite", "glm_moe_dsa", "mellum",
                                    "olmoe", "qwen3_next", "sarvam_mla",    "solar_open"};

using Naming = std::map<std::string, std::vector<std::string>>;

Naming naming_of_experts(const Config& config) {
  const std::string type = config.text("model_type");
  if (type == "minimax") {
    const std::string expert = "block_sparse_moe.experts.0.";
    return {{"mlp.experts.gate_up_proj", {expert + "w1.weight", expert + "w3.weight"}},
            {"mlp.experts.down_proj", {expert + "w2.weight"}},
            {"mlp.gate.weight", {"block_sparse_moe.gate.weight"}}};
  }
  if (std::ranges::find(kNamedLikeQwen, type) != kNamedLikeQwen.end()) {
    return {{"mlp.experts.gate_up_proj", {"mlp.experts.0.gate_proj.weight", "mlp.experts.0.up_proj.weight"}},
            {"mlp.experts.down_proj", {"mlp.experts.0.down_proj.weight"}}};
  }
  Naming naming;
  // A config that does not fit its family is refused later, with the tensors at hand.
  static_cast<void>(failure_of([&] {
    const Model model(config);
    for (const FusedParameter& parameter : Fusions(model, "transformers5").parameters()) {
      if (!parameter.rule) continue;
      const std::size_t prefix = model.layers()[parameter.weights.front()->layer].size();
      std::vector<std::string>& names = naming[parameter.name.substr(prefix)] = {};
      for (const Weight* weight : parameter.weights) {
        if (weight->expert <= 0) names.push_back(weight->tensor.name.substr(prefix));
      }
    }
  }));
  return naming;
}

}  // namespace

// PEFT names an adapter's tensors after its method, and after the adapter, which is "default" unless chosen.
bool is_adapter_tensor(std::string_view name) {
  return has(name, ".lora_") || has(name, ".modules_to_save.") || has(name, ".default.") || name.ends_with(".default");
}

HubNames::HubNames(Config config)
    : config_(std::move(config)), known_family_(find_family(config_) != nullptr), naming_(naming_of_experts(config_)) {}

bool HubNames::apply(StoredBuffer& stored) const {
  Buffer& buffer = stored.buffer;
  if (is_derived(buffer.name)) return false;
  if (stored.refusal.empty()) {
    try {
      std::vector<Piece> pieces;
      for (Piece& piece : buffer.pieces) translate(std::move(piece), pieces);
      buffer.pieces = std::move(pieces);
    } catch (const InputError& error) {
      stored.refusal = fmt::format("{}: {}: {}", stored.place.file->path().string(), buffer.name, error.what());
    }
  }
  if (!stored.refusal.empty()) unwrap(buffer.name);
  return true;
}

void HubNames::translate(Piece piece, std::vector<Piece>& pieces) const {
  std::string& name = piece.tensor.name;
  // Some architectures have adapters of their own, which are part of their hub checkpoints.
  if (unwrap(name) || known_family_) {
    if (is_adapter_tensor(name))
      fail("it belongs to a PEFT adapter, and only one that PEFT has saved by itself can be merged, with --lora");
    remove_step(name, "base_layer.");
  }

  const std::size_t mlp = naming_.empty() ? std::string::npos : name.rfind(".mlp.");
  if (mlp == std::string::npos) return pieces.push_back(std::move(piece));
  const std::string layer = name.substr(0, mlp + 1);
  const std::string rest = name.substr(mlp + 1);
  if (rest == "mlp.experts.gate_up_proj") return unstack(piece, layer, naming_.at(rest), pieces);
  if (rest == "mlp.experts.down_proj") return unstack(piece, layer, naming_.at(rest), pieces);
  if (rest.starts_with("mlp.experts.gate_up_proj") || rest.starts_with("mlp.experts.down_proj")) {
    fail("it goes with stacked experts, and reshard knows no hub name for it");
  }
  if (naming_.contains(rest)) name = layer + naming_.at(rest).front();
  pieces.push_back(std::move(piece));
}

/// transformers 5 holds a layer's experts in one tensor, [experts, rows, columns], with `names` in turn in the rows.
void HubNames::unstack(const Piece& stack, const std::string& layer, const std::vector<std::string>& names,
                       std::vector<Piece>& pieces) const {
  const Shape& shape = stack.tensor.shape;
  const std::int64_t experts = config_.size({"num_experts", "num_local_experts", "n_routed_experts"});
  const auto blocks = std::ssize(names);
  if (shape.size() != 3 || shape[0] != experts || shape[1] % blocks != 0 || experts > kMaxExperts) {
    fail("it has the shape {}, but {} describes {} experts", to_string(shape), config_.origin(), experts);
  }
  if (element_count(stack.box) == 0) return;
  const Strides strides = stack.strides.empty() ? row_major(shape_of(stack.box)) : stack.strides;
  for (std::int64_t expert = stack.box[0].begin; expert < stack.box[0].end; ++expert) {
    for (std::int64_t block = 0; block < blocks; ++block) {
      const Interval all = chunk({0, shape[1]}, blocks, block);
      const Interval rows = intersect(stack.box[1], all);
      if (rows.size() == 0) continue;
      std::string name = names[block];
      name.replace(name.find('0'), 1, std::to_string(expert));
      pieces.push_back({{layer + name, {all.size(), shape[2]}},
                        {{rows.begin - all.begin, rows.end - all.begin}, stack.box[2]},
                        stack.offset + offset_within(stack.box, strides, {{expert, expert + 1}, rows, stack.box[2]}),
                        {strides[1], strides[2]}});
    }
  }
}

}  // namespace reshard::checkpoints
