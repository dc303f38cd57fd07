#include "backends/engines/sglang.h"

#include "backends/engines/parameters.h"
#include "backends/models/sharding.h"

namespace reshard::sglang {
namespace {

using engines::ShardSpec;

constexpr std::int64_t kVocabularyMultiple = 64;

Fusions::Facts facts_of(const Parallelism& grid) {
  Fusions::Facts facts{{"tp", grid.tp}, {"dp", grid.dp}, {"ep", grid.ep}, {"fuse", {}}};
  if (grid.fuse_shared) facts["fuse"] = *grid.fuse_shared ? 1 : 0;
  return facts;
}

class Writer {
 public:
  Writer(const Model& model, const Parallelism& grid)
      : model_(model),
        sizes_(model.dimensions()),
        grid_(grid),
        fusions_(engines::fusions_for(model, "SGLang", "sglang", facts_of(grid))),
        sharder_(grid.tp, grid.pp) {}

  Layout write() && {
    check();
    const Interval last{grid_.pp - 1, grid_.pp};
    for (const FusedParameter& parameter : fusions_.parameters()) {
      const Weight& first = *parameter.weights.front();
      if (first.layer != Weight::kNone) {
        add(parameter, {stage_of(first.layer), stage_of(first.layer) + 1});
      } else if (engines::is_embedding(model_, parameter)) {
        add_embedding(parameter);
      } else {
        add(parameter, first.padded && fusions_.flag("head_on_every_stage") ? Interval{0, grid_.pp} : last);
      }
    }
    return std::move(sharder_).build();
  }

 private:
  void check() const {
    const std::string& architecture = model_.family().architecture;
    if (grid_.dp > 1 && !fusions_.flag("dp_attention"))
      fail("SGLang's {} has no data-parallel attention", architecture);
    within(grid_.dp == 1 ? "its attention" : "its attention, with tp / dp for tp",
           [&] { require_heads_fit(sizes_, grid_.tp / grid_.dp); });
    if (grid_.pp > sizes_.layers) fail("pp={} exceeds the {} layers", grid_.pp, sizes_.layers);
    if (grid_.ep > 1 && sizes_.experts == 0) fail("ep={} needs a model with experts", grid_.ep);
    require_divisible(sizes_.experts, "experts", "ep", grid_.ep);
    if (sizes_.experts > 0 && grid_.tp > sizes_.experts && fusions_.flag("tp_within_experts")) {
      fail("tp={} exceeds the {} experts", grid_.tp, sizes_.experts);
    }
    // SGLang would start all the same, and serve another model than the checkpoint's.
    if (sizes_.tied_head && !fusions_.flag(grid_.pp > 1 ? "ties_across_stages" : "ties")) {
      fail("SGLang's {} cannot tie its head to the embedding{}", architecture,
           fusions_.flag("ties") ? " across stages" : "");
    }
  }

  /// The last stages take one more where the layers do not divide.
  [[nodiscard]] std::int64_t stage_of(std::int64_t layer) const {
    const std::int64_t least = sizes_.layers / grid_.pp;
    const std::int64_t short_stages = grid_.pp - sizes_.layers % grid_.pp;
    return layer < short_stages * least ? layer / least : (layer + short_stages) / (least + 1);
  }

  void add_embedding(const FusedParameter& embedding) {
    // Of two names for one parameter, sharded_state keeps the first in sort order.
    FusedParameter first = sizes_.tied_head && grid_.pp == 1 ? engines::as_head(model_, embedding) : embedding;
    first.copies = grid_.dp;
    add(first, {0, 1});
    if (sizes_.tied_head && grid_.pp > 1) add(engines::as_head(model_, embedding), {grid_.pp - 1, grid_.pp});
  }

  void add(const FusedParameter& parameter, Interval stages) {
    require_divisible(grid_.tp, "ranks", "copies", parameter.copies);
    sharder_.add(parameter, stages, [&](int rank) { return spec(parameter, rank); });
  }

  [[nodiscard]] ShardSpec spec(const FusedParameter& parameter, int rank) const {
    if (parameter.slots > 0) {
      const int ways = grid_.tp / grid_.ep;
      const Interval slots = chunk({0, parameter.slots}, grid_.ep, rank / ways);
      return {.ways = ways, .part = rank % ways, .slots = slots, .key = grid_.ep == 1 ? "tp" : "tp / ep"};
    }
    const int ways = grid_.tp / static_cast<int>(parameter.copies);
    std::int64_t vocabulary = round_up(sizes_.vocabulary, kVocabularyMultiple);
    if (vocabulary % ways != 0) vocabulary = round_up(sizes_.vocabulary, kVocabularyMultiple * ways);
    return {.ways = ways, .part = rank % ways, .vocabulary = vocabulary, .key = ways == grid_.tp ? "tp" : "tp / dp"};
  }

  const Model& model_;
  const Dimensions& sizes_;
  Parallelism grid_;
  Fusions fusions_;
  engines::TpSharder sharder_;
};

}  // namespace

Layout layout(const Model& model, const Parallelism& parallelism) { return Writer(model, parallelism).write(); }

}  // namespace reshard::sglang
