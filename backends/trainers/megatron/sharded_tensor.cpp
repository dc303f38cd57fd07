#include "backends/trainers/megatron/sharded_tensor.h"

#include <algorithm>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::megatron {

Parameter parameter_for(const Model& model, const Key& key, std::int64_t layer, std::int64_t expert,
                        std::int64_t rows) {
  if (key.mtp_layer != Slot::kNone) {
    if (key.mtp_layer >= model.dimensions().mtp_layers) {
      fail(
          "a {} model has no multi-token prediction layers on the hub; of a checkpoint, leave them out with --exclude "
          "'mtp.*'",
          model.family().model_type);
    }
    layer = model.dimensions().layers + key.mtp_layer;
  }
  auto parameter = Parameter::named(model, key.name, static_cast<int>(layer), static_cast<int>(expert));
  if (!parameter) fail("the {} model that the config describes has no such tensor", model.family().model_type);
  if (const Role role = parameter->slot().role; role == Role::embedding || role == Role::head) parameter->pad_to(rows);
  return std::move(*parameter);
}

std::vector<Piece> pieces_of(const Model& model, const ShardedTensor& shard) {
  const Key key = Key::parse(shard.key);
  const Box& box = shard.box;
  const Strides& strides = shard.strides;
  if (!contains(whole(shard.shape), box) || strides.size() != box.size()) {
    fail("its part {} is not within its shape {}", to_string(box), to_string(shard.shape));
  }
  Shape stack;
  const bool stacks_layers = key.in_layer && key.layer == Slot::kNone;
  const bool stacks_experts = key.in_expert && key.expert == Slot::kNone;
  if (stacks_layers) stack.push_back(model.dimensions().layers);
  if (stacks_experts) stack.push_back(model.dimensions().experts);
  const auto axes = std::ssize(stack);
  if (key.form == Key::Form::grouped || std::ssize(box) <= axes ||
      !std::equal(stack.begin(), stack.end(), shard.shape.begin())) {
    fail("it has the shape {}, but the config calls for a stack of {} tensors", to_string(shard.shape),
         to_string(stack));
  }

  std::vector<Piece> pieces;
  const Interval layers = stacks_layers ? box[0] : Interval{key.layer, std::int64_t{key.layer} + 1};
  const Interval experts = stacks_experts ? box[axes - 1] : Interval{key.expert, std::int64_t{key.expert} + 1};
  for (std::int64_t layer = layers.begin; layer < layers.end; ++layer) {
    for (std::int64_t expert = experts.begin; expert < experts.end; ++expert) {
      const Parameter parameter = parameter_for(model, key, layer, expert, shard.shape[axes]);
      Shape wanted = parameter.shape();
      if (key.form != Key::Form::plain) wanted[0] /= 2;
      Box inner(box.begin() + axes, box.end());
      if (key.form == Key::Form::up_half) inner[0] = {inner[0].begin + wanted[0], inner[0].end + wanted[0]};
      wanted.insert(wanted.begin(), stack.begin(), stack.end());
      if (shard.shape != wanted) {
        fail("it has the shape {}, but the config calls for {}", to_string(shard.shape), to_string(wanted));
      }
      const std::int64_t offset = shard.offset + (layer - layers.begin) * strides[0] +
                                  (stacks_experts ? (expert - experts.begin) * strides[axes - 1] : 0);
      std::ranges::move(parameter.pieces(inner, offset, {strides.begin() + axes, strides.end()}),
                        std::back_inserter(pieces));
    }
  }
  return pieces;
}

std::vector<std::string> copies_of(const Model& model, const Key& key) {
  const Dimensions& dimensions = model.dimensions();
  const bool is_embedding = key.name == "embedding.word_embeddings.weight";
  const bool is_head = dimensions.tied_head ? is_embedding : key.name == "output_layer.weight";
  std::vector<std::string> names;
  for (std::int64_t layer = dimensions.layers; layer < dimensions.layers + dimensions.mtp_layers; ++layer) {
    if (is_embedding) names.push_back(fmt::format("model.layers.{}.embed_tokens.weight", layer));
    if (is_head) names.push_back(fmt::format("model.layers.{}.shared_head.head.weight", layer));
  }
  return names;
}

}  // namespace reshard::megatron
