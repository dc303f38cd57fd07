#include "backends/trainers/megatron/layout.h"

#include "backends/models/sharding.h"
#include "backends/trainers/common/source.h"
#include "backends/trainers/megatron/parameter.h"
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
  const auto& [tp, pp, vpp, dp, ep, etp, first, last, mtp] = grid;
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

/// Adds the parameters of one model chunk.
class ChunkWriter {
 public:
  ChunkWriter(LayoutBuilder& builder, const Model& model, const Parallelism& grid, int chunk)
      : builder_(builder),
        model_(model),
        grid_(grid),
        stage_(chunk % grid.pp),
        prefix_(grid.vpp > 1 ? fmt::format("model{}.", chunk / grid.pp) : "") {}

  void add_outside_layers(Role role) { add(prefix_, {role}); }

  /// Each chunk numbers its layers from 0.
  void add_layer(int layer, std::int64_t local_number) {
    const std::string prefix = fmt::format("{}decoder.layers.{}.", prefix_, local_number);
    for (const Weight& weight : model_.weights_of_layer(layer)) add(prefix, weight.slot);
  }

  void add_mtp_layer(int number) {
    const std::string prefix = fmt::format("{}mtp.layers.{}.", prefix_, number);
    for (const Weight& weight : model_.weights_of_layer(static_cast<int>(model_.dimensions().layers) + number)) {
      add(is_of_mtp(weight.slot.role) ? prefix : prefix + "mtp_model_layer.", weight.slot);
    }
  }

 private:
  /// Of this stage's ranks. Those that hold the same weights are evenly spaced.
  [[nodiscard]] std::vector<int> every_nth_rank(int first, int step) const {
    const int size = grid_.tp * grid_.dp;
    std::vector<int> ranks;
    for (int rank = first; rank < size; rank += step) ranks.push_back(stage_ * size + rank);
    return ranks;
  }

  void add(std::string prefix, const Slot& slot) {
    std::optional<Parameter> parameter = Parameter::starting_with(model_, slot);
    if (!parameter) return;
    if (slot.role == Role::embedding || slot.role == Role::head) {
      parameter->pad_to(round_up(model_.dimensions().vocabulary, kVocabularyMultiple * grid_.tp));
    }
    const bool routed = is_routed_expert(slot.role);
    const auto local_experts = static_cast<int>(model_.dimensions().experts / grid_.ep);
    if (routed) prefix += fmt::format("mlp.experts.local_experts.{}.", slot.expert % local_experts);
    // TransformerEngine keeps these whole, so a model may be trained with a TP that does not divide them.
    const bool kept_whole =
        (slot.role == Role::q_down || slot.role == Role::kv_down) && !parameter->splits_into(grid_.tp);

    const int parts = routed ? grid_.etp : grid_.tp;
    LayoutBuilder::Row row{{prefix + parameter->name(), parameter->dtype()}};
    for (int index = 0; index < parts; ++index) {
      builder_.hold(row,
                    routed ? every_nth_rank(slot.expert / local_experts * parts + index, grid_.ep * parts)
                           : every_nth_rank(index, parts),
                    kept_whole ? parameter->shard("tp", 1, 0) : parameter->shard(routed ? "etp" : "tp", parts, index));
    }
    builder_.add_buffer(std::move(row));
  }

  LayoutBuilder& builder_;
  const Model& model_;
  const Parallelism& grid_;
  int stage_;
  std::string prefix_;
};

}  // namespace

Layout layout(const Model& model, const Parallelism& parallelism) {
  LayoutBuilder builder(parallelism.ranks());
  check(model.dimensions(), parallelism);
  const std::vector<Interval> chunks = layers_of_chunks(model.dimensions().layers, parallelism);
  for (int index = 0; index < std::ssize(chunks); ++index) {
    ChunkWriter writer(builder, model, parallelism, index);
    if (index == 0) writer.add_outside_layers(Role::embedding);
    for (std::int64_t layer = chunks[index].begin; layer < chunks[index].end; ++layer) {
      writer.add_layer(static_cast<int>(layer), layer - chunks[index].begin);
    }
    if (index + 1 < std::ssize(chunks)) continue;
    writer.add_outside_layers(Role::final_norm);
    const std::int64_t mtp_layers = model.dimensions().mtp_layers;
    for (int number = 0; number < mtp_layers; ++number) writer.add_mtp_layer(number);
    // Unless it is the first stage too, the last keeps one copy of the embedding, for MTP layers and a tied head.
    if (index > 0 && mtp_layers > 0) writer.add_outside_layers(Role::embedding);
    if (!model.dimensions().tied_head || (index > 0 && mtp_layers == 0)) writer.add_outside_layers(Role::head);
  }
  return std::move(builder).build();
}

}  // namespace megatron

std::unique_ptr<ShardSource> megatron_source(const std::filesystem::path& config,
                                             const megatron::Parallelism& parallelism, int rank, BufferLookup lookup,
                                             std::optional<DType> dtype) try {
  const auto& [tp, pp, vpp, dp, ep, etp, first, last, mtp] = parallelism;
  require_sizes({tp, pp, vpp, dp, ep, etp, first.value_or(1), last.value_or(1), mtp == 0 ? 1 : mtp});
  return lookup_source(megatron::layout(trained_model(config, dtype, mtp), parallelism), rank, std::move(lookup));
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
