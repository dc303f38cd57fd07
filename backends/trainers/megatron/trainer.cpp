#include "backends/trainers/megatron/trainer.h"

#include <algorithm>
#include <set>

#include "interface/support/fail.h"

namespace reshard::megatron {
namespace {

std::int64_t mtp_layers_in(const Settings& settings) {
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

/// The start of `name` for what a rank holds all of or none of: a layer, or a tower. Empty for any other.
std::string_view unit_of(std::string_view name, const Key& key) {
  if (!key.in_language_model) return name.substr(0, name.find('.') + 1);
  if (!key.layer() && !key.mtp_layer()) return {};
  return name.substr(0, name.find('.', name.find_first_of("0123456789")) + 1);
}

/// One name for a parameter of all the experts of a layer, of which a rank holds only some.
std::string name_for_all_experts(Key key) {
  if (key.in_expert()) key.set_expert(0);
  return key.name;
}

/// An engine that takes whatever it is offered would not miss a bias or a norm.
void require_whole_units(const MegatronTable& table, const Config& config, const std::vector<std::size_t>& places) {
  std::set<std::string_view> units;
  std::set<std::string> held;
  for (const std::size_t place : places) {
    const Key key = Key::parse(table.names()[place]);
    units.insert(unit_of(table.names()[place], key));
    held.insert(name_for_all_experts(key));
  }
  for (std::size_t place = 0; place < table.names().size(); ++place) {
    const std::string_view name = table.names()[place];
    const Key key = Key::parse(name);
    const std::string_view unit = unit_of(name, key);
    if (unit.empty() || !units.contains(unit) || held.contains(name_for_all_experts(key))) continue;
    const std::vector<Tensor> tensors = whole_view(table.parameter(place), 0).tensors();
    if (tensors.empty()) continue;  // It is padding alone.
    fail("{} calls for {}, but {} of the Megatron model has no {}", config.origin(), tensors.front().name,
         unit.substr(0, unit.size() - 1), name.substr(unit.size()));
  }
}

void append_with_copies(std::vector<Piece> own, const std::vector<std::string>& copies, std::vector<Piece>& pieces) {
  for (Piece& piece : own) {
    pieces.push_back(piece);
    for (const std::string& name : copies) {
      piece.tensor.name = name;
      pieces.push_back(piece);
    }
  }
}

}  // namespace

LiveRank describe_rank(const Config& config, const Settings& settings, std::span<const LiveTensor> tensors) {
  std::vector<Key> keys;
  for (const LiveTensor& tensor : tensors) {
    for (const ShardedTensor& shard : tensor.shards) keys.push_back(Key::parse(shard.key));
  }
  // The first stage has no MTP layer, but gives the hub's copies of the embedding.
  const std::int64_t mtp_layers = std::max(count_mtp_layers(keys), mtp_layers_in(settings));
  const Parameters parameters(Model(config, {.mtp_layers = mtp_layers}), is_hybrid(keys, settings));
  settings.require_fit(parameters.model(), parameters.table(), config);
  require_same_tie(parameters.model(), config, settings);

  LiveRank rank{.pieces = {}, .aliases = parameters.model().aliases()};
  std::vector<std::size_t> places;
  for (const LiveTensor& tensor : tensors) {
    std::vector<Piece>& pieces = rank.pieces.emplace_back();
    for (const ShardedTensor& shard : tensor.shards) {
      Held held = within(tensor.name, [&] { return held_by(parameters, shard); });
      append_with_copies(std::move(held.pieces), parameters.copies_of(Key::parse(shard.key)), pieces);
      places.insert(places.end(), held.places.begin(), held.places.end());
    }
  }
  require_whole_units(parameters.table(), config, places);
  return rank;
}

}  // namespace reshard::megatron
