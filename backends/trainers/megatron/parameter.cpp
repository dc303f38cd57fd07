#include "backends/trainers/megatron/parameter.h"

#include <algorithm>

#include "backends/models/sharding.h"

namespace reshard::megatron {
namespace {

struct Fusion {
  std::string_view module;
  std::vector<Role> roles;
};

/// Of the fusions that start with a role, the first whose tensors all exist applies.
const std::vector<Fusion>& fusions() {
  using enum Role;
  static const std::vector<Fusion> table{
      {"embedding.word_embeddings", {embedding}},
      {"decoder.final_layernorm", {final_norm}},
      {"output_layer", {head}},
      {"input_layernorm", {input_norm}},
      {"pre_mlp_layernorm", {post_attention_norm}},
      {"self_attention.linear_qkv", {q, k, v}},
      {"self_attention.linear_proj", {o}},
      {"self_attention.q_layernorm", {q_norm}},
      {"self_attention.k_layernorm", {k_norm}},
      {"self_attention.linear_q_proj", {q}},
      {"self_attention.linear_q_down_proj", {q_down}},
      {"self_attention.q_layernorm", {q_down_norm}},
      {"self_attention.linear_q_up_proj", {q_up}},
      {"self_attention.linear_kv_down_proj", {kv_down}},
      {"self_attention.kv_layernorm", {kv_down_norm}},
      {"self_attention.linear_kv_up_proj", {kv_up}},
      {"mlp.linear_fc1", {gate, up}},
      {"mlp.linear_fc2", {down}},
      {"mlp.router", {router}},
      {"mlp.router", {router_bias}},
      {"linear_fc1", {expert_gate, expert_up}},
      {"linear_fc2", {expert_down}},
      {"mlp.shared_experts.linear_fc1", {shared_gate, shared_up}},
      {"mlp.shared_experts.linear_fc2", {shared_down}},
      {"mlp.shared_experts", {shared_scale}},
      {"enorm", {mtp_embedding_norm}},
      {"hnorm", {mtp_hidden_norm}},
      {"eh_proj", {mtp_projection}},
      {"final_layernorm", {mtp_final_norm}},
  };
  return table;
}

std::string_view suffix(const Slot& slot) {
  if (slot.role == Role::router_bias) return "expert_bias";
  if (slot.role == Role::shared_scale && !slot.bias) return "gate_weight";
  return slot.bias ? "bias" : "weight";
}

}  // namespace

std::optional<Parameter> Parameter::starting_with(const Model& model, const Slot& slot) {
  const auto fusion = std::ranges::find_if(fusions(), [&](const Fusion& candidate) {
    return candidate.roles.front() == slot.role &&
           std::ranges::all_of(candidate.roles, [&](Role role) { return model.find(slot.with(role)) != nullptr; });
  });
  if (fusion == fusions().end()) return std::nullopt;
  std::vector<const Weight*> weights;
  for (const Role role : fusion->roles) weights.push_back(&model.at(slot.with(role)));

  Parameter parameter;
  parameter.name_ = fmt::format("{}.{}", fusion->module, suffix(slot));
  parameter.slot_ = slot;
  parameter.dtype_ = common_dtype(weights);
  parameter.axis_ = slot.role == Role::q_down || slot.role == Role::kv_down ? 0 : parallel_axis(slot);
  // Query groups take turns in linear_qkv: each has its query heads, then its k head, then its v head.
  const bool grouped = slot.role == Role::q && weights.size() > 1;
  const std::int64_t groups = grouped ? model.dimensions().kv_heads : 1;
  parameter.blocks_ = grouped ? 1 : std::ssize(weights);
  parameter.shape_ = weights.front()->tensor.shape;
  parameter.shape_[0] = 0;
  for (std::int64_t group = 0; group < groups; ++group) {
    for (const Weight* weight : weights) {
      parameter.runs_.push_back({weight, chunk({0, weight->tensor.shape[0]}, groups, group)});
      parameter.shape_[0] += parameter.runs_.back().rows.size();
    }
  }
  return parameter;
}

std::optional<Parameter> Parameter::named(const Model& model, std::string_view name, int layer, int expert) {
  for (const Fusion& fusion : fusions()) {
    if (!name.starts_with(fusion.module)) continue;
    std::optional<Parameter> parameter =
        starting_with(model, {fusion.roles.front(), layer, expert, name.ends_with(".bias")});
    if (parameter && parameter->name() == name) return parameter;
  }
  return std::nullopt;
}

void Parameter::pad_to(std::int64_t rows) { shape_[0] = std::max(shape_[0], rows); }

std::vector<Piece> Parameter::pieces(const Box& box, std::int64_t offset, const Strides& strides) const {
  std::vector<Piece> found;
  std::int64_t top = 0;
  for (const auto& [weight, rows] : runs_) {
    if (const Interval held = intersect(box[0], Interval{top, top + rows.size()}); held.size() > 0) {
      Box logical = box;
      logical[0] = {rows.begin + held.begin - top, rows.begin + held.end - top};
      found.push_back({weight->tensor, logical, offset + (held.begin - box[0].begin) * strides[0], strides});
    }
    top += rows.size();
  }
  return found;
}

bool Parameter::splits_into(std::int64_t parts) const { return !axis_ || shape_[*axis_] / blocks_ % parts == 0; }

Shape Parameter::shard_shape(std::int64_t parts) const {
  Shape shape = shape_;
  if (axis_) shape[*axis_] /= parts;
  return shape;
}

std::vector<Piece> Parameter::shard_pieces(std::int64_t parts, std::int64_t index, std::int64_t offset,
                                           const Strides& strides) const {
  std::vector<Piece> found;
  for (std::int64_t block = 0; block < blocks_; ++block) {
    Box box = whole(shape_);
    box[0] = chunk(box[0], blocks_, block);
    if (axis_) box[*axis_] = chunk(box[*axis_], parts, index);
    std::ranges::move(pieces(box, offset + block * box[0].size() * strides[0], strides), std::back_inserter(found));
  }
  return found;
}

Buffer Parameter::shard(std::string_view key, std::int64_t parts, std::int64_t index) const {
  if (axis_ && !splits_into(parts)) {
    require_divisible(shape_[*axis_] / blocks_, fmt::format("{} of {}", *axis_ == 0 ? "rows" : "columns", name_), key,
                      parts);
  }
  const Shape shape = shard_shape(parts);
  Buffer buffer{name_, dtype_, shape, shard_pieces(parts, index, 0, row_major(shape))};
  std::int64_t filled = 0;
  for (const Piece& piece : buffer.pieces) filled += element_count(piece.box);
  buffer.padding.push_back({filled, element_count(shape)});
  return buffer;
}

}  // namespace reshard::megatron
