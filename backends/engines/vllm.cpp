#include "backends/engines/vllm.h"

#include <algorithm>

#include "backends/engines/parameters.h"
#include "backends/models/sharding.h"

namespace reshard::vllm {
namespace {

using engines::ShardSpec;

constexpr std::int64_t kVocabularyMultiple = 64;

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
        fusions_(engines::fusions_for(model, "vLLM", "vllm",
                                      {{"tp", grid.tp},
                                       {"dp", grid.dp},
                                       {"ep", grid.expert_parallel ? grid.tp * grid.dp : 1},
                                       {"release", grid.release == Release::v0_10 ? "0.10" : "0.35"}})),
        sharder_(grid.tp, grid.pp, grid.dp) {}

  Layout write() && {
    check();
    const Interval all{0, grid_.pp};
    const bool everywhere = fusions_.flag("ends_on_every_stage");
    const Interval first = everywhere ? all : Interval{0, 1};
    const Interval last = everywhere ? all : Interval{grid_.pp - 1, grid_.pp};
    for (const FusedParameter& parameter : fusions_.parameters()) {
      if (const int layer = parameter.weights.front()->layer; layer != Weight::kNone) {
        add(parameter, {stages_[layer], stages_[layer] + 1});
      } else if (!engines::is_embedding(model_, parameter)) {
        add(parameter, last);
      } else {
        // Where a tied pair meets, it goes by the head's name.
        if (!sizes_.tied_head || first != last || !fusions_.flag("ties")) add(parameter, first);
        if (sizes_.tied_head) add(engines::as_head(model_, parameter), last);
      }
    }
    return std::move(sharder_).build();
  }

 private:
  void check() const {
    if (grid_.release == Release::v0_10 && !fusions_.flag("in_0_10")) {
      fail("reshard does not know how vLLM 0.10 holds a {} model", model_.family().model_type);
    }
    require_heads_fit(sizes_, grid_.tp);
    if (grid_.pp > sizes_.layers) fail("pp={} exceeds the {} layers", grid_.pp, sizes_.layers);
    if (grid_.expert_parallel && sizes_.experts == 0) fail("ep={} needs a model with experts", grid_.tp * grid_.dp);

    std::vector<bool> routes(grid_.pp);
    for (const Weight& weight : model_.weights()) {
      if (weight.expert == 0) routes[stages_.at(weight.layer)] = true;
    }
    if (fusions_.flag("tp_within_experts") && std::count(routes.begin(), routes.end(), true) > 0 &&
        grid_.tp > sizes_.experts) {
      fail("tp={} exceeds the {} experts", grid_.tp, sizes_.experts);
    }
    const auto dense = std::find(routes.begin(), routes.end(), false);
    if (fusions_.flag("experts_on_every_stage") && dense != routes.end()) {
      fail("vLLM's {} needs a layer with experts on every stage, and stage {} has none", model_.family().architecture,
           dense - routes.begin());
    }
  }

  void add(const FusedParameter& parameter, Interval stages) {
    require_divisible(grid_.tp, "ranks", "copies", parameter.copies);
    sharder_.add(parameter, stages, [&](int part) { return spec(parameter, part); });
  }

  [[nodiscard]] ShardSpec spec(const FusedParameter& parameter, int part) const {
    if (parameter.slots > 0) {
      const int ways = grid_.tp * grid_.dp;
      if (!grid_.expert_parallel) return {ways, part, {0, sizes_.experts}, 0, grid_.dp == 1 ? "tp" : "tp x dp"};
      // The first ranks take one more where the experts do not divide.
      const auto start = [&](std::int64_t r) {
        return r * (sizes_.experts / ways) + std::min(r, sizes_.experts % ways);
      };
      return {.slots = {start(part), start(part + 1)}};
    }
    const int ways = grid_.tp / static_cast<int>(parameter.copies);
    return {.ways = ways, .part = part % ways, .vocabulary = round_up(sizes_.vocabulary, kVocabularyMultiple)};
  }

  const Model& model_;
  const Dimensions& sizes_;
  Parallelism grid_;
  std::vector<int> stages_;
  Fusions fusions_;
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
      names[stages[layer]].push_back(fmt::format("{}self_attn.{}.{}_scale", model.layers()[layer], attention, of));
    }
  }
  return names;
}

}  // namespace reshard::vllm
