#include "backends/engines/vllm.h"

#include <algorithm>
#include <array>
#include <map>

#include "backends/models/cutting.h"
#include "interface/layout_builder.h"

namespace reshard::vllm {
namespace {

constexpr std::int64_t kVocabularyMultiple = 64;
constexpr std::array kFamilies{"llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3"};

/// The parameter `name` holds `roles`, one under another. It is named like the first of them, with
/// `name` in place of `replaces` and all that follows up to ".weight" or ".bias".
struct Fusion {
  std::vector<Role> roles;
  std::string_view replaces;
  std::string_view name;
};

/// Of the entries that have a role, the first whose tensors all exist applies. Other tensors keep their names.
const std::vector<Fusion>& fusions(bool latent_attention) {
  using enum Role;
  static const std::vector<Fusion> common{
      {{q, k, v}, "q_proj", "qkv_proj"},
      {{gate, up}, "gate_proj", "gate_up_proj"},
      {{expert_gate, expert_up}, "experts.", "experts.w13_weight"},
      {{expert_down}, "experts.", "experts.w2_weight"},
      {{router_bias}, "gate.", "experts.e_score_correction_bias"},
      {{shared_gate, shared_up}, "shared_experts.", "experts._shared_experts.gate_up_proj"},
      {{shared_down}, "shared_experts.", "experts._shared_experts.down_proj"},
  };
  static const std::vector<Fusion> latent = [] {
    std::vector<Fusion> table{
        {{q_down, kv_down}, "q_a_proj", "fused_qkv_a_proj"},
        {{q}, "q_proj", "mla_attn.q_proj"},
        {{q_down_norm}, "q_a_layernorm", "mla_attn.q_a_layernorm"},
        {{q_up}, "q_b_proj", "mla_attn.q_b_proj"},
        {{o}, "o_proj", "mla_attn.o_proj"},
    };
    table.insert(table.end(), common.begin(), common.end());
    return table;
  }();
  return latent_attention ? latent : common;
}

class Writer {
 public:
  Writer(const Model& model, const Parallelism& parallelism)
      : model_(model),
        sizes_(model.dimensions()),
        tp_(parallelism.tp),
        ep_(parallelism.expert_parallel),
        builder_(tp_) {}

  Layout write() && {
    check();
    for (const Weight& weight : model_.weights()) {
      if (weight.slot.role == Role::embedding && sizes_.tied_head) {
        // Of two names for one parameter, sharded_state keeps the first in sort order. DeepSeek never ties.
        if (is("deepseek_v3")) add(weight.tensor.name, {&weight});
        add("lm_head.weight", {&weight});
      } else if (weight.slot.expert <= 0) {
        add_if_first(weight);
      }
    }
    return std::move(builder_).build();
  }

 private:
  [[nodiscard]] bool is(std::string_view model_type) const { return model_.family().served_as == model_type; }

  void check() const {
    if (std::ranges::none_of(kFamilies, [&](std::string_view family) { return is(family); })) {
      fail("reshard does not know how vLLM holds a {} model", model_.family().model_type);
    }
    require_heads_fit(sizes_, tp_);
    require_divisible(padded_vocabulary(), "rows of the padded vocabulary", "tp", tp_);
    if (ep_ && sizes_.experts == 0) fail("ep={} needs a model with experts", tp_);
    const bool routes =
        std::ranges::any_of(model_.weights(), [](const Weight& w) { return w.slot.role == Role::router; });
    if (is("qwen3_moe") && routes && tp_ > sizes_.experts) fail("tp={} exceeds the {} experts", tp_, sizes_.experts);
    if (const Weight* bias = model_.find({Role::o, 0, Slot::kNone, true}); bias != nullptr && !is("llama")) {
      fail("vLLM's {} has no place for {}", model_.family().architecture, bias->tensor.name);
    }
  }

  [[nodiscard]] std::int64_t padded_vocabulary() const { return round_up(sizes_.vocabulary, kVocabularyMultiple); }

  /// Adds the parameter that starts with `weight`, if there is one.
  void add_if_first(const Weight& weight) {
    const Slot& slot = weight.slot;
    const std::string& name = weight.tensor.name;
    const std::vector<Fusion>& table = fusions(sizes_.kv_heads == 0);
    const auto fusion = std::ranges::find_if(table, [&](const Fusion& entry) {
      return std::ranges::find(entry.roles, slot.role) != entry.roles.end() &&
             std::ranges::all_of(entry.roles, [&](Role role) { return model_.find(slot.with(role)) != nullptr; });
    });
    if (fusion == table.end()) return add(name, {&weight});
    if (fusion->roles.front() != slot.role) return;

    const bool routed = is_routed_expert(slot.role);
    std::vector<const Weight*> weights;
    for (int expert = 0; expert < (routed ? sizes_.experts : 1); ++expert) {
      for (const Role role : fusion->roles) {
        weights.push_back(&model_.at({role, slot.layer, routed ? expert : Slot::kNone, slot.bias}));
      }
    }
    const std::string suffix = routed || slot.role == Role::router_bias ? "" : name.substr(name.rfind('.'));
    add(fmt::format("{}{}{}", name.substr(0, name.find(fusion->replaces)), fusion->name, suffix), weights);
  }

  void add(std::string name, const std::vector<const Weight*>& weights) {
    const std::vector<Tensor> members = tensors_of(weights);
    const auto [cut, is_new] = cuts_.try_emplace({weights.front()->slot.role, weights.front()->slot.bias});
    if (is_new) {
      Cut made = cut_of(members);
      for (int rank = 0; rank < tp_; ++rank) made.shares.push_back(share(weights, rank));
      cut->second = builder_.add_cut(std::move(made));
    }
    builder_.add_buffer({std::move(name), common_dtype(weights)}, cut->second, members);
  }

  [[nodiscard]] Share share(const std::vector<const Weight*>& weights, int rank) const {
    const Role role = weights.front()->slot.role;
    Share share{{rank}, shape_of(slice(*weights.front(), rank)), {}};
    share.shape[0] = 0;
    Packer packer(share);
    const Interval experts = experts_of(rank);
    for (std::size_t member = 0; member < weights.size(); ++member) {
      const int expert = weights[member]->slot.expert;
      Box box = slice(*weights[member], rank);
      if (expert <= 0) share.shape[0] += box[0].size();
      if (expert == Slot::kNone || (experts.begin <= expert && expert < experts.end))
        packer.append(member, std::move(box));
    }
    if (is_routed_expert(role)) share.shape.insert(share.shape.begin(), experts.size());
    if (role == Role::embedding || role == Role::head) share.shape[0] = padded_vocabulary() / tp_;
    packer.pad();
    return share;
  }

  /// The first ranks take one more where the experts do not divide.
  [[nodiscard]] Interval experts_of(std::int64_t rank) const {
    if (!ep_) return {0, sizes_.experts};
    const auto start = [&](std::int64_t r) { return r * (sizes_.experts / tp_) + std::min(r, sizes_.experts % tp_); };
    return {start(rank), start(rank + 1)};
  }

  [[nodiscard]] Box slice(const Weight& weight, int rank) const {
    Box box = whole(weight.tensor.shape);
    const Role role = weight.slot.role;
    const std::optional<std::size_t> axis = parallel_axis(weight.slot);
    if (!axis || (ep_ && is_routed_expert(role))) return box;
    if (role == Role::embedding || role == Role::head) {
      const Interval padded = chunk({0, padded_vocabulary()}, tp_, rank);
      box[0] = {std::min(padded.begin, sizes_.vocabulary), std::min(padded.end, sizes_.vocabulary)};
    } else if ((role == Role::k || role == Role::v) && sizes_.kv_heads < tp_) {
      box[0] = chunk(box[0], sizes_.kv_heads, rank / (tp_ / sizes_.kv_heads));
    } else {
      require_divisible(weight.tensor, *axis, "tp", tp_);
      box[*axis] = chunk(box[*axis], tp_, rank);
    }
    return box;
  }

  const Model& model_;
  const Dimensions& sizes_;
  int tp_;
  bool ep_;
  LayoutBuilder builder_;
  std::map<std::pair<Role, bool>, int> cuts_;
};

}  // namespace

Layout layout(const Model& model, const Parallelism& parallelism) { return Writer(model, parallelism).write(); }

}  // namespace reshard::vllm
