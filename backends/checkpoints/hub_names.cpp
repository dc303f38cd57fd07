#include "backends/checkpoints/hub_names.h"

#include <algorithm>
#include <array>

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

const Family* naming_of_experts(const Config& config) {
  if (const Family* family = find_family(config)) return family->mixture.empty() ? nullptr : family;
  const auto like = [](std::string_view type) {
    const Family& family = *std::ranges::find(families(), type, &Family::model_type);
    return family.mixture.empty() ? nullptr : &family;
  };
  const std::string type = config.text("model_type");
  if (type == "minimax") return like("mixtral");
  return std::ranges::find(kNamedLikeQwen, type) == kNamedLikeQwen.end() ? nullptr : like("qwen3_moe");
}

std::string_view module_name(const Family& family, Role role) {
  return std::ranges::find(family.mixture, role, &Module::role)->name;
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

  const std::size_t mlp = naming_ == nullptr ? std::string::npos : name.rfind(".mlp.");
  if (mlp == std::string::npos) return pieces.push_back(std::move(piece));
  const std::string layer = name.substr(0, mlp + 1);
  const std::string rest = name.substr(mlp + 1);
  if (rest == "mlp.experts.gate_up_proj") return unstack(piece, layer, {Role::expert_gate, Role::expert_up}, pieces);
  if (rest == "mlp.experts.down_proj") return unstack(piece, layer, {Role::expert_down}, pieces);
  if (rest.starts_with("mlp.experts.gate_up_proj") || rest.starts_with("mlp.experts.down_proj")) {
    fail("it goes with stacked experts, and reshard knows no hub name for it");
  }
  if (rest == "mlp.gate.weight") name = fmt::format("{}{}.weight", layer, module_name(*naming_, Role::router));
  pieces.push_back(std::move(piece));
}

/// transformers 5 holds a layer's experts in one tensor, [experts, rows, columns], with `roles` in turn in the rows.
void HubNames::unstack(const Piece& stack, const std::string& layer, const std::vector<Role>& roles,
                       std::vector<Piece>& pieces) const {
  const Shape& shape = stack.tensor.shape;
  const std::int64_t experts = config_.size({"num_experts", "num_local_experts", "n_routed_experts"});
  const auto blocks = std::ssize(roles);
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
      const std::string module = fmt::format(fmt::runtime(module_name(*naming_, roles[block])), expert);
      pieces.push_back({{layer + module + ".weight", {all.size(), shape[2]}},
                        {{rows.begin - all.begin, rows.end - all.begin}, stack.box[2]},
                        stack.offset + offset_within(stack.box, strides, {{expert, expert + 1}, rows, stack.box[2]}),
                        {strides[1], strides[2]}});
    }
  }
}

}  // namespace reshard::checkpoints
