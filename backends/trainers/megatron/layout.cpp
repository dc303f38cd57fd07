#include "backends/trainers/megatron/layout.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "backends/models/sharding.h"
#include "backends/trainers/common/source.h"
#include "backends/trainers/megatron/parameters.h"
#include "interface/layout/builder.h"

namespace reshard {
namespace megatron {
namespace {

// The default of --make-vocab-size-divisible-by.
constexpr std::int64_t kVocabularyMultiple = 128;

void check(const Dimensions& dimensions, const Parallelism& grid) {
  require_heads_fit(dimensions, grid.tp);
  if (dimensions.experts == 0 && grid.ep > 1) fail("ep={} needs a model with experts", grid.ep);
  require_divisible(dimensions.experts, "experts", "ep", grid.ep);
  if (dimensions.experts > 0 && std::int64_t{grid.tp} * grid.dp % (std::int64_t{grid.etp} * grid.ep) != 0) {
    fail("etp={} x ep={} does not divide the tp={} x dp={} ranks of a stage", grid.etp, grid.ep, grid.tp, grid.dp);
  }
}

/// Chunk c is virtual stage c / pp of pipeline rank c % pp.
std::vector<Interval> layers_of_chunks(std::int64_t layers, const Parallelism& grid) {
  const auto& [tp, pp, vpp, dp, ep, etp, first, last, mtp, hybrid] = grid;
  if (pp == 1 && (vpp > 1 || first || last)) fail("vpp, first and last need pp of 2 or more");
  const std::int64_t rest = layers - first.value_or(0) - last.value_or(0);
  const int others = pp - (first ? 1 : 0) - (last ? 1 : 0);
  if (others == pp) require_divisible(layers, "layers", "pp", pp);
  if (others == 0 ? rest != 0 : (rest <= 0 || rest % others != 0)) {
    fail("first and last leave {} of the {} layers for the other {} stages of pp={}", rest, layers, others, pp);
  }

  std::vector<std::int64_t> per_stage(pp, others == 0 ? 0 : rest / others);
  per_stage.front() = first.value_or(per_stage.front());
  per_stage.back() = last.value_or(per_stage.back());
  for (const std::int64_t count : per_stage) require_divisible(count, "layers of one stage", "vpp", vpp);

  std::vector<Interval> chunks;
  for (int index = 0; index < pp * vpp; ++index) {
    const std::int64_t begin = chunks.empty() ? 0 : chunks.back().end;
    chunks.push_back({begin, begin + per_stage[index % pp] / vpp});
  }
  return chunks;
}

/// Each once, in the order in which a view of all the segments has them.
std::vector<Tensor> tensors_in(const MegatronParameter& parameter) {
  std::vector<Tensor> tensors;
  for (const View& segment : parameter.segments) {
    for (const Tensor& tensor : segment.tensors()) {
      if (std::ranges::count(tensors, tensor.name, &Tensor::name) == 0) tensors.push_back(tensor);
    }
  }
  return tensors;
}

/// Gives each parameter to the ranks that hold it.
class Placer {
 public:
  Placer(const Model& model, const Parallelism& grid)
      : parameters_(model, grid.hybrid), grid_(grid), builder_(grid.ranks()), dimensions_(model.dimensions()) {
    check(dimensions_, grid);
    if (grid.hybrid && !parameters_.table().find(parameters_.name_of(Key::parse(kHybridNorm)))) {
      fail("a {} model is never a HybridModel, so leave out hybrid", model.family().model_type);
    }
    chunks_ = layers_of_chunks(parameters_.layers(), grid);
  }

  [[nodiscard]] Layout layout() && {
    const auto last = static_cast<int>(chunks_.size()) - 1;
    // Unless it is the first stage too, the last keeps one copy of the embedding, for MTP layers and a tied head.
    const bool copies_embedding = last > 0 && dimensions_.mtp_layers > 0;
    const bool has_head = !dimensions_.tied_head || (last > 0 && !copies_embedding);
    for (std::size_t place = 0; place < parameters_.table().names().size(); ++place) {
      Key key = Key::parse(parameters_.table().names()[place]);
      if (const std::optional<int> layer = key.layer()) {
        const auto chunk = std::ranges::upper_bound(chunks_, *layer, {}, &Interval::end);
        key.set_layer(*layer - chunk->begin);  // Each chunk numbers its layers from 0.
        add(place, key, static_cast<int>(chunk - chunks_.begin()));
      } else if (key.name.starts_with("decoder.") || key.mtp_layer() || key.is_head()) {
        if (has_head || !key.is_head()) add(place, key, last);
      } else {
        add(place, key, 0);
        if (copies_embedding && key.is_embedding()) add(place, key, last);
      }
    }
    return std::move(builder_).build();
  }

 private:
  /// Of one stage's ranks. Those that hold the same weights are evenly spaced.
  [[nodiscard]] std::vector<int> every_nth_rank(int stage, int first, int step) const {
    const int size = grid_.tp * grid_.dp;
    std::vector<int> ranks;
    for (int rank = first; rank < size; rank += step) ranks.push_back(stage * size + rank);
    return ranks;
  }

  void add(std::size_t place, Key key, int chunk) {
    const MegatronParameter parameter = parameters_.table().parameter(place);
    const std::optional<int> expert = key.expert();
    const int parts = expert ? grid_.etp : grid_.tp;
    int first_rank = 0;
    if (expert) {
      const auto local_experts = static_cast<int>(std::max<std::int64_t>(dimensions_.experts / grid_.ep, 1));
      key.set_expert(*expert % local_experts);
      first_rank = *expert / local_experts * parts;
    }
    const std::string name =
        (grid_.vpp > 1 ? fmt::format("model{}.", chunk / grid_.pp) : "") + parameters_.name_of(key);
    // TransformerEngine keeps some whole, so a model may be trained with a TP that does not divide them.
    const bool splits = splits_into(parameter, parts);
    if (!splits && !parameter.or_whole) {
      const std::size_t axis = parameter.tp_axis.value_or(0);
      for (const View& segment : parameter.segments) {
        require_divisible(segment.shape()[axis], fmt::format("{} of {}", axis == 0 ? "rows" : "columns", key.name),
                          expert ? "etp" : "tp", parts);
      }
    }

    const int stage = chunk % grid_.pp;
    const std::vector<Tensor> members = tensors_in(parameter);
    const int step = expert ? grid_.ep * parts : parts;
    const auto [known, is_new] = shardings_.try_emplace({parameter.form, stage, first_rank, parts, step});
    if (is_new) {
      const View view = whole_view(parameter, round_up(dimensions_.vocabulary, kVocabularyMultiple * grid_.tp));
      Sharding sharding = sharding_of(members);
      for (int index = 0; index < parts; ++index) {
        Shard& shard = sharding.shards.emplace_back(shard_view(parameter, view, splits ? parts : 1, index).as_shard());
        shard.ranks = every_nth_rank(stage, first_rank + index, step);
      }
      known->second = within(name, [&] { return builder_.add_sharding(std::move(sharding)); });
    }
    builder_.add_buffer({name, parameter.dtype}, known->second, members);
  }

  Parameters parameters_;
  const Parallelism& grid_;
  LayoutBuilder builder_;
  Dimensions dimensions_;
  std::vector<Interval> chunks_;
  /// By the parameter's form, its stage, the first rank, the number of parts, and the step to their next holders.
  std::map<std::tuple<std::size_t, int, int, int, int>, int> shardings_;
};

}  // namespace

Layout layout(const Model& model, const Parallelism& parallelism) { return Placer(model, parallelism).layout(); }

}  // namespace megatron

std::unique_ptr<ShardSource> megatron_source(const std::filesystem::path& config,
                                             const megatron::Parallelism& parallelism, int rank, BufferLookup lookup,
                                             std::optional<DType> dtype) try {
  const auto& [tp, pp, vpp, dp, ep, etp, first, last, mtp, hybrid] = parallelism;
  require_sizes({tp, pp, vpp, dp, ep, etp, first.value_or(1), last.value_or(1), mtp == 0 ? 1 : mtp});
  return lookup_source(megatron::layout(trained_model(config, dtype, mtp), parallelism), rank, std::move(lookup));
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
