#include "backends/engines/sglang.h"

#include <algorithm>
#include <array>

#include "backends/engines/parameters.h"
#include "backends/models/sharding.h"

namespace reshard::sglang {
namespace {

using engines::FusedParameter;
using engines::Fusion;
using engines::ShardSpec;

constexpr std::int64_t kVocabularyMultiple = 64;

enum class Tying : std::uint8_t {
  never,
  in_one_stage,
  always,  ///< The last stage of a pipeline gets a copy.
};

/// What differs between SGLang's model classes.
struct ModelTraits {
  std::string_view family;
  Tying tying = Tying::never;
  bool head_on_every_stage = false;
  bool data_parallel_attention = false;
  bool output_bias = false;
  bool only_sparse_layers = false;
  bool can_fuse_shared = false;
};

constexpr std::array<ModelTraits, 9> kTraits{{
    {.family = "llama", .tying = Tying::in_one_stage, .head_on_every_stage = true, .output_bias = true},
    {.family = "mistral", .tying = Tying::in_one_stage, .head_on_every_stage = true},
    {.family = "mixtral", .head_on_every_stage = true},
    {.family = "qwen2", .tying = Tying::always},
    {.family = "qwen3", .tying = Tying::always, .data_parallel_attention = true, .output_bias = true},
    {.family = "qwen2_moe", .head_on_every_stage = true, .data_parallel_attention = true, .only_sparse_layers = true},
    {.family = "qwen3_moe",
     .head_on_every_stage = true,
     .data_parallel_attention = true,
     .output_bias = true,
     .only_sparse_layers = true},
    {.family = "glm4_moe", .head_on_every_stage = true, .data_parallel_attention = true, .can_fuse_shared = true},
    {.family = "deepseek_v3", .tying = Tying::in_one_stage, .data_parallel_attention = true, .can_fuse_shared = true},
}};

const ModelTraits& traits_of(const Family& family) {
  const auto* traits = std::ranges::find(kTraits, std::string_view(family.served_as), &ModelTraits::family);
  if (traits == kTraits.end()) fail("reshard does not know how SGLang holds a {} model", family.model_type);
  return *traits;
}

std::vector<Fusion> fusions() {
  using enum Role;
  return {{{q, k, v}, "q_proj", "qkv_proj"},
          {{q_down, kv_down}, "q_a_proj", "fused_qkv_a_proj_with_mqa"},
          {{gate, up}, "gate_proj", "gate_up_proj"},
          {{shared_gate, shared_up}, "gate_proj", "gate_up_proj"},
          {{expert_gate, expert_up}, "experts.", "experts.w13_weight"},
          {{expert_down}, "experts.", "experts.w2_weight"}};
}

bool is_among(Role role, std::initializer_list<Role> roles) { return std::ranges::find(roles, role) != roles.end(); }

class Writer {
 public:
  Writer(const Model& model, const Parallelism& grid)
      : model_(model),
        sizes_(model.dimensions()),
        traits_(traits_of(model.family())),
        grid_(grid),
        fused_(grid.fuse_shared.value_or(can_fuse() && (traits_.family == "glm4_moe" || sizes_.experts == 256))),
        sharder_(model, grid.tp, grid.pp) {}

  Layout write() && {
    check_sizes();
    check_tensors();
    const Interval last{grid_.pp - 1, grid_.pp};
    for (FusedParameter& parameter : engines::fuse(model_, fusions())) {
      const Slot slot = parameter.weights.front()->slot;
      if (fused_ && is_among(slot.role, {Role::shared_gate, Role::shared_down})) continue;
      if (fused_ && is_routed_expert(slot.role)) append_shared_expert(parameter);
      if (slot.role == Role::router && traits_.family == "glm4_moe") parameter.dtype = DType::f32;

      if (slot.layer != Slot::kNone) {
        add(parameter, slot.role, {stage_of(slot.layer), stage_of(slot.layer) + 1});
      } else if (slot.role == Role::embedding) {
        add_embedding(parameter);
      } else {
        add(parameter, slot.role,
            slot.role == Role::head && traits_.head_on_every_stage ? Interval{0, grid_.pp} : last);
      }
    }
    return std::move(sharder_).build();
  }

 private:
  [[nodiscard]] std::string_view architecture() const { return model_.family().architecture; }

  /// It takes one shared expert as wide as a routed one, and all the experts on each rank.
  [[nodiscard]] bool can_fuse() const {
    const int layer = static_cast<int>(sizes_.layers) - 1;
    const Weight* shared = model_.find({Role::shared_up, layer});
    const Weight* routed = model_.find({Role::expert_up, layer, 0});
    return traits_.can_fuse_shared && grid_.ep == 1 && shared != nullptr && routed != nullptr &&
           shared->tensor.shape == routed->tensor.shape;
  }

  void check_sizes() const {
    if (grid_.dp > 1 && !traits_.data_parallel_attention) {
      fail("SGLang's {} has no data-parallel attention", architecture());
    }
    within(grid_.dp == 1 ? "its attention" : "its attention, with tp / dp for tp",
           [&] { require_heads_fit(sizes_, grid_.tp / grid_.dp); });
    if (grid_.pp > sizes_.layers) fail("pp={} exceeds the {} layers", grid_.pp, sizes_.layers);
    if (grid_.ep > 1 && sizes_.experts == 0) fail("ep={} needs a model with experts", grid_.ep);
    require_divisible(sizes_.experts, "experts", "ep", grid_.ep);
    if (sizes_.experts > 0 && grid_.tp > sizes_.experts && traits_.family != "mixtral") {
      fail("tp={} exceeds the {} experts", grid_.tp, sizes_.experts);
    }
    if (fused_ && !can_fuse()) fail("fuse=1 needs ep=1, and a DeepSeek or GLM with one shared expert");
  }

  /// SGLang would start all the same, and serve another model than the checkpoint's.
  void check_tensors() const {
    if (sizes_.tied_head && traits_.tying != Tying::always && (traits_.tying == Tying::never || grid_.pp > 1)) {
      fail("SGLang's {} cannot tie its head to the embedding{}", architecture(),
           traits_.tying == Tying::never ? "" : " across stages");
    }
    for (const Weight& weight : model_.weights()) {
      const Role role = weight.slot.role;
      const bool takes_bias = role == Role::o ? traits_.output_bias : is_among(role, {Role::q, Role::k, Role::v});
      if ((weight.slot.bias && !takes_bias) || (role == Role::gate && traits_.only_sparse_layers)) {
        fail("SGLang's {} has no place for {}", architecture(), weight.tensor.name);
      }
    }
  }

  /// The last stages take one more where the layers do not divide.
  [[nodiscard]] std::int64_t stage_of(std::int64_t layer) const {
    const std::int64_t least = sizes_.layers / grid_.pp;
    const std::int64_t short_stages = grid_.pp - sizes_.layers % grid_.pp;
    return layer < short_stages * least ? layer / least : (layer + short_stages) / (least + 1);
  }

  void append_shared_expert(FusedParameter& stack) const {
    const Slot& slot = stack.weights.front()->slot;
    const auto append = [&](Role role) { stack.weights.push_back(&model_.at({role, slot.layer})); };
    if (slot.role == Role::expert_down) {
      append(Role::shared_down);
    } else {
      append(Role::shared_gate);
      append(Role::shared_up);
    }
    stack.dtype = common_dtype(stack.weights);
  }

  void add_embedding(const FusedParameter& embedding) {
    const FusedParameter head{"lm_head.weight", embedding.weights, embedding.dtype};
    // Of two names for one parameter, sharded_state keeps the first in sort order.
    add(sizes_.tied_head && grid_.pp == 1 ? head : embedding, Role::embedding, {0, 1});
    if (sizes_.tied_head && grid_.pp > 1) add(head, Role::head, {grid_.pp - 1, grid_.pp});
  }

  void add(const FusedParameter& parameter, Role role, Interval stages) {
    sharder_.add(parameter, stages, [&](int rank) { return spec(role, rank); });
  }

  [[nodiscard]] ShardSpec spec(Role role, int rank) const {
    using enum Role;
    if (is_routed_expert(role)) {
      const int ways = grid_.tp / grid_.ep;
      const Interval slots = chunk({0, sizes_.experts + (fused_ ? 1 : 0)}, grid_.ep, rank / ways);
      return {.ways = ways, .part = rank % ways, .slots = slots, .key = grid_.ep == 1 ? "tp" : "tp / ep"};
    }
    const int ways = is_among(role, {embedding, q, o, q_up, kv_up}) ? grid_.tp / grid_.dp : grid_.tp;
    std::int64_t vocabulary = round_up(sizes_.vocabulary, kVocabularyMultiple);
    if (vocabulary % ways != 0) vocabulary = round_up(sizes_.vocabulary, kVocabularyMultiple * ways);
    return {.ways = ways, .part = rank % ways, .vocabulary = vocabulary, .key = ways == grid_.tp ? "tp" : "tp / dp"};
  }

  const Model& model_;
  const Dimensions& sizes_;
  const ModelTraits& traits_;
  Parallelism grid_;
  bool fused_;
  engines::TpSharder sharder_;
};

}  // namespace

Layout layout(const Model& model, const Parallelism& parallelism) { return Writer(model, parallelism).write(); }

}  // namespace reshard::sglang
