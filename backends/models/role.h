#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace reshard {

/// A Role is what a tensor does in a decoder. Trainers and engines cut tensors by role, whatever the family.
enum class Role : std::uint8_t {
  embedding,
  head,
  final_norm,
  input_norm,
  post_attention_norm,
  q,
  k,
  v,
  o,
  q_norm,
  k_norm,
  // Multi-head latent attention
  q_down,
  q_down_norm,
  q_up,
  kv_down,
  kv_down_norm,
  kv_up,
  // A dense MLP
  gate,
  up,
  down,
  // A mixture of experts
  router,
  router_bias,
  expert_gate,
  expert_up,
  expert_down,
  shared_gate,
  shared_up,
  shared_down,
  shared_scale,  ///< Weighs the shared expert's output, for each token.
  // What a layer for multi-token prediction (MTP) has besides a decoder layer's tensors
  mtp_embedding_norm,
  mtp_hidden_norm,
  mtp_projection,
  mtp_final_norm,
};

/// A tensor's place in the model.
struct Slot {
  static constexpr int kNone = -1;

  Role role = Role::embedding;
  int layer = kNone;
  int expert = kNone;
  bool bias = false;

  /// The slot beside this one, such as the up projection of the same expert.
  [[nodiscard]] Slot with(Role other) const { return {other, layer, expert, bias}; }
  auto operator<=>(const Slot&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 for a pointer.
};

[[nodiscard]] constexpr bool is_routed_expert(Role role) {
  return role == Role::expert_gate || role == Role::expert_up || role == Role::expert_down;
}

[[nodiscard]] constexpr bool is_of_mtp(Role role) {
  return role == Role::mtp_embedding_norm || role == Role::mtp_hidden_norm || role == Role::mtp_projection ||
         role == Role::mtp_final_norm;
}

/// Whether block FP8 is for this tensor: a projection within a layer's attention or MLP. Routers are too sensitive.
[[nodiscard]] constexpr bool is_quantizable(const Slot& slot) {
  switch (slot.role) {
    using enum Role;
    case q:
    case k:
    case v:
    case o:
    case q_down:
    case q_up:
    case kv_down:
    case kv_up:
    case gate:
    case up:
    case down:
    case expert_gate:
    case expert_up:
    case expert_down:
    case shared_gate:
    case shared_up:
    case shared_down:
      return !slot.bias;
    default:
      return false;
  }
}

/// The axis that tensor parallelism cuts, or nullopt if every rank holds the whole tensor.
[[nodiscard]] constexpr std::optional<std::size_t> parallel_axis(const Slot& slot) {
  switch (slot.role) {
    case Role::embedding:
    case Role::head:
    case Role::q:
    case Role::k:
    case Role::v:
    case Role::q_up:
    case Role::kv_up:
    case Role::gate:
    case Role::up:
    case Role::expert_gate:
    case Role::expert_up:
    case Role::shared_gate:
    case Role::shared_up:
    case Role::mtp_projection:
      return 0;
    case Role::o:
    case Role::down:
    case Role::expert_down:
    case Role::shared_down:
      // The bias is added once, after the ranks' sum.
      return slot.bias ? std::nullopt : std::optional<std::size_t>(1);
    default:
      return std::nullopt;
  }
}

}  // namespace reshard
