#include "backends/trainers/megatron/trainer.h"

#include <algorithm>
#include <set>

#include "interface/support/fail.h"

namespace reshard::megatron {
namespace {

std::int64_t count_mtp_layers(const Settings& settings) {
  const std::int64_t depth = std::max<std::int64_t>(settings.find("mtp_num_layers").value_or(0), 0);
  return settings.find("mtp_use_repeated_layer") == 1 ? std::min<std::int64_t>(depth, 1) : depth;
}

/// No shape shows this, and an untied head would pass for a replica of the embedding.
void require_same_tie(const Model& model, const Config& config, const Settings& settings) {
  const bool tied = settings.find("share_embeddings_and_output_weights") == 1;
  if (tied == model.dimensions().tied_head) return;
  fail("{} has share_embeddings_and_output_weights {}, but {} has tie_word_embeddings {}", settings.origin, tied,
       config.origin(), !tied);
}

/// The names of parameters in a layer, with one for all the experts.
using Held = std::map<std::int64_t, std::set<std::string>>;

void note_held(const Model& model, const ShardedTensor& shard, Held& held) {
  const Key key = Key::parse(shard.key);
  if (key.mtp_layer != Slot::kNone) held[model.dimensions().layers + key.mtp_layer].insert(key.name);
  if (key.in_layer) held[key.layer == Slot::kNone ? shard.box[0].begin : key.layer].insert(key.name);
}

/// An engine that takes whatever it is offered would not miss a bias or a norm.
void require_whole_layers(const Model& model, const Config& config, const Held& held) {
  for (const auto& [layer, names] : held) {
    for (const Weight& weight : model.weights_of_layer(static_cast<int>(layer))) {
      if (weight.slot.expert > 0) continue;
      const std::optional<Parameter> parameter = Parameter::starting_with(model, weight.slot);
      if (!parameter || names.contains(parameter->name())) continue;
      fail("{} calls for {}, but that layer of the Megatron model has no {}", config.origin(), weight.tensor.name,
           parameter->name());
    }
  }
}

void append_pieces(const Model& model, const ShardedTensor& shard, std::vector<Piece>& pieces) {
  const std::vector<std::string> copies = copies_of(model, Key::parse(shard.key));
  for (Piece& piece : pieces_of(model, shard)) {
    pieces.push_back(piece);
    for (const std::string& name : copies) {
      piece.tensor.name = name;
      pieces.push_back(piece);
    }
  }
}

}  // namespace

LiveRank describe_rank(const Config& config, const Settings& settings, std::span<const LiveTensor> tensors) {
  const Model model(config, count_mtp_layers(settings));
  settings.require_fit(model, config);
  require_same_tie(model, config, settings);

  LiveRank rank;
  Held held;
  for (const LiveTensor& tensor : tensors) {
    std::vector<Piece>& pieces = rank.pieces.emplace_back();
    for (const ShardedTensor& shard : tensor.shards) {
      within(tensor.name, [&] { append_pieces(model, shard, pieces); });
      note_held(model, shard, held);
    }
  }
  require_whole_layers(model, config, held);
  if (model.dimensions().tied_head) rank.aliases.emplace("lm_head.weight", model.at({Role::embedding}).tensor.name);
  return rank;
}

}  // namespace reshard::megatron
