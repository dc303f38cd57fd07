#include "backends/engines/vllm.h"

#include <algorithm>
#include <array>

#include "backends/engines/parameters.h"
#include "backends/models/sharding.h"

namespace reshard::vllm {
namespace {

using engines::FusedParameter;
using engines::Fusion;
using engines::ShardSpec;

constexpr std::int64_t kVocabularyMultiple = 64;
constexpr std::array kFamilies{"llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3"};
constexpr std::array kFamiliesSince0_35{"mistral", "qwen2_moe", "glm4_moe"};

/// Of several names for one parameter, sharded_state keeps the first in sort order. So these follow vLLM's modules.
std::vector<Fusion> fusions(std::string_view family, Release release) {
  using enum Role;
  std::vector<Fusion> table{{{q, k, v}, "q_proj", "qkv_proj"}, {{gate, up}, "gate_proj", "gate_up_proj"}};
  const auto add = [&](std::initializer_list<Fusion> more) { table.insert(table.end(), more); };
  if (family == "deepseek_v3") {
    add({{{q_down, kv_down}, "q_a_proj", "fused_qkv_a_proj"},
         {{q}, "q_proj", "mla_attn.q_proj"},
         {{q_down_norm}, "q_a_layernorm", "mla_attn.q_a_layernorm"},
         {{q_up}, "q_b_proj", "mla_attn.q_b_proj"},
         {{o}, "o_proj", "mla_attn.o_proj"}});
  }
  if (release == Release::v0_10) {
    add({{{expert_gate, expert_up}, "experts.", "experts.w13_weight"},
         {{expert_down}, "experts.", "experts.w2_weight"},
         {{router_bias}, "gate.", "experts.e_score_correction_bias"},
         {{shared_gate, shared_up}, "shared_experts.", "experts._shared_experts.gate_up_proj"},
         {{shared_down}, "shared_experts.", "experts._shared_experts.down_proj"}});
    return table;
  }
  if (family == "glm4_moe") {
    add({{{router_bias}, "gate.", "experts.routed_experts.e_score_correction_bias"}});
  } else if (family != "mixtral") {
    add({{{router}, "gate.", "experts.gate"}, {{router_bias}, "gate.", "experts.gate.e_score_correction_bias"}});
  }
  add({{{expert_gate, expert_up}, "experts.", "experts.routed_experts.w13_weight"},
       {{expert_down}, "experts.", "experts.routed_experts.w2_weight"}});
  if (family == "qwen2_moe") {
    add({{{shared_gate, shared_up}, "shared_expert", "experts._shared_experts._layer.shared_experts.gate_up_proj"},
         {{shared_down}, "shared_expert", "experts._shared_experts._layer.shared_experts.down_proj"},
         {{shared_scale}, "shared_expert", "experts._shared_experts._layer.gate"}});
  } else {
    add({{{shared_gate, shared_up}, "shared_expert", "experts._shared_experts._layer.gate_up_proj"},
         {{shared_down}, "shared_expert", "experts._shared_experts._layer.down_proj"}});
  }
  return table;
}

/// The stage of each layer. Those left over go to the stages just before the last, which has the head.
std::vector<int> stages_of_layers(std::int64_t layers, int pp) {
  std::vector<int> stages;
  for (int stage = 0; stage < pp; ++stage) {
    const bool takes_one_more = stage < pp - 1 && pp - 1 - stage <= layers % pp;
    stages.insert(stages.end(), layers / pp + (takes_one_more ? 1 : 0), stage);
  }
  return stages;
}

class Writer {
 public:
  Writer(const Model& model, const Parallelism& grid)
      : model_(model),
        sizes_(model.dimensions()),
        grid_(grid),
        stages_(stages_of_layers(sizes_.layers, grid.pp)),
        sharder_(model, grid.tp, grid.pp, grid.dp) {}

  Layout write() && {
    check();
    const Interval all{0, grid_.pp};
    const Interval first = is("mixtral") ? all : Interval{0, 1};
    const Interval last = is("mixtral") ? all : Interval{grid_.pp - 1, grid_.pp};
    for (FusedParameter& parameter : engines::fuse(model_, fusions(model_.family().served_as, grid_.release))) {
      const Slot& slot = parameter.weights.front()->slot;
      if (slot.role == Role::router && is("glm4_moe")) parameter.dtype = DType::f32;
      if (slot.layer != Slot::kNone) {
        add(parameter, {stages_[slot.layer], stages_[slot.layer] + 1});
      } else if (slot.role != Role::embedding) {
        add(parameter, last);
      } else {
        // Where a tied pair meets, it goes by the head's name. DeepSeek and GLM never tie.
        if (!sizes_.tied_head || first != last || is("deepseek_v3") || is("glm4_moe")) add(parameter, first);
        if (sizes_.tied_head) add({"lm_head.weight", parameter.weights, parameter.dtype}, last);
      }
    }
    return std::move(sharder_).build();
  }

 private:
  [[nodiscard]] bool is(std::string_view model_type) const { return model_.family().served_as == model_type; }

  void check() const {
    const auto is_among = [&](const auto& families) {
      return std::ranges::any_of(families, [&](std::string_view family) { return is(family); });
    };
    const bool is_current = grid_.release == Release::v0_35;
    if (!is_among(kFamilies) && !(is_current && is_among(kFamiliesSince0_35))) {
      fail("reshard does not know how vLLM{} holds a {} model", is_current ? "" : " 0.10", model_.family().model_type);
    }
    require_heads_fit(sizes_, grid_.tp);
    if (grid_.pp > sizes_.layers) fail("pp={} exceeds the {} layers", grid_.pp, sizes_.layers);
    if (grid_.expert_parallel && sizes_.experts == 0) fail("ep={} needs a model with experts", grid_.tp * grid_.dp);
    if (const Weight* bias = model_.find({Role::o, 0, Slot::kNone, true}); bias != nullptr && !is("llama")) {
      fail("vLLM's {} has no place for {}", model_.family().architecture, bias->tensor.name);
    }

    std::vector<bool> routes(grid_.pp);
    for (int layer = 0; layer < sizes_.layers; ++layer) {
      if (model_.find({Role::router, layer}) != nullptr) routes[stages_[layer]] = true;
    }
    if (is("qwen3_moe") && std::count(routes.begin(), routes.end(), true) > 0 && grid_.tp > sizes_.experts) {
      fail("tp={} exceeds the {} experts", grid_.tp, sizes_.experts);
    }
    const auto dense = std::find(routes.begin(), routes.end(), false);
    if (is_current && (is("qwen3_moe") || is("glm4_moe")) && dense != routes.end()) {
      fail("vLLM's {} needs a layer with experts on every stage, and stage {} has none", model_.family().architecture,
           dense - routes.begin());
    }
  }

  void add(const FusedParameter& parameter, Interval stages) {
    sharder_.add(parameter, stages, [&](int part) { return spec(parameter.weights.front()->slot.role, part); });
  }

  [[nodiscard]] ShardSpec spec(Role role, int part) const {
    if (is_routed_expert(role)) {
      const int ways = grid_.tp * grid_.dp;
      if (!grid_.expert_parallel) return {ways, part, {0, sizes_.experts}, 0, grid_.dp == 1 ? "tp" : "tp x dp"};
      // The first ranks take one more where the experts do not divide.
      const auto start = [&](std::int64_t r) {
        return r * (sizes_.experts / ways) + std::min(r, sizes_.experts % ways);
      };
      return {.slots = {start(part), start(part + 1)}};
    }
    // With all three at once, DeepSeek divides the tokens for the shared expert, and not its width.
    const bool is_shared = role == Role::shared_gate || role == Role::shared_up || role == Role::shared_down;
    if (is_shared && is("deepseek_v3") && grid_.expert_parallel && grid_.dp > 1) return {};
    return {.ways = grid_.tp, .part = part % grid_.tp, .vocabulary = round_up(sizes_.vocabulary, kVocabularyMultiple)};
  }

  const Model& model_;
  const Dimensions& sizes_;
  Parallelism grid_;
  std::vector<int> stages_;
  engines::TpSharder sharder_;
};

}  // namespace

Layout layout(const Model& model, const Parallelism& parallelism) { return Writer(model, parallelism).write(); }

std::vector<std::vector<std::string>> cache_scales(const Model& model, const Parallelism& parallelism, bool in_fp8) {
  const bool is_old = parallelism.release == Release::v0_10;
  const bool is_latent = model.dimensions().kv_heads == 0;
  std::vector<std::string_view> scales;
  if (!is_old) scales = {"_q", "_k", "_v", "_prob"};
  if (in_fp8 && (is_old || !is_latent)) scales.insert(scales.end(), {"q", "k", "v", "prob"});
  if (scales.empty()) return {};
  std::vector<std::vector<std::string>> names(parallelism.pp);
  const std::vector<int> stages = stages_of_layers(model.dimensions().layers, parallelism.pp);
  const std::string_view attention = is_latent ? "mla_attn.mla_attn" : "attn";
  for (std::size_t layer = 0; layer < stages.size(); ++layer) {
    for (const std::string_view of : scales) {
      names[stages[layer]].push_back(fmt::format("model.layers.{}.self_attn.{}.{}_scale", layer, attention, of));
    }
  }
  return names;
}

}  // namespace reshard::vllm
