#include "backends/engines/parameters.h"

#include <algorithm>

#include "backends/models/sharding.h"
#include "interface/quant_scheme.h"

namespace reshard::engines {
namespace {

/// An engine counts blocks from the corner of its own parameter, so they must be the tensor's blocks too.
void require_whole_blocks(const Tensor& tensor, const Box& box, const ShardSpec& spec, const Weight* fused_with) {
  if (box.size() != 2) fail("{} is in FP8, but is no matrix", tensor.name);
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    if (box[axis].size() == tensor.shape[axis] || box[axis].size() % fp8::kBlock == 0) continue;
    fail("{}={} would split a block of FP8: it cuts {} into parts of {} {}, which is no multiple of {}", spec.key,
         spec.ways, tensor.name, box[axis].size(), axis == 0 ? "rows" : "columns", fp8::kBlock);
  }
  if (fused_with != nullptr && box[0].size() % fp8::kBlock != 0) {
    fail("{} would share a block of FP8 with {}: its {} rows are no multiple of {}", tensor.name,
         fused_with->tensor.name, box[0].size(), fp8::kBlock);
  }
}

Box slice_of(const Weight& weight, const ShardSpec& spec) {
  Box box = whole(weight.tensor.shape);
  if (!weight.tp_axis) return box;
  Interval& cut = box[*weight.tp_axis];
  if (weight.padded) {
    require_divisible(spec.vocabulary, "rows of the padded vocabulary", spec.key, spec.ways);
    const Interval padded = chunk({0, spec.vocabulary}, spec.ways, spec.part);
    cut = {std::min(padded.begin, cut.end), std::min(padded.end, cut.end)};
  } else if (weight.heads > 0 && weight.heads < spec.ways) {
    cut = chunk(cut, weight.heads, spec.part * weight.heads / spec.ways);
  } else {
    require_divisible(weight.tensor, *weight.tp_axis, spec.key, spec.ways);
    cut = chunk(cut, spec.ways, spec.part);
  }
  return box;
}

std::int64_t weights_in_a_slot(const FusedParameter& parameter) {
  return std::ssize(parameter.weights) / std::max<std::int64_t>(parameter.slots, 1);
}

Shard shard_of(const FusedParameter& parameter, const ShardSpec& spec, Unit unit) {
  const std::vector<const Weight*>& weights = parameter.weights;
  const std::int64_t in_a_slot = weights_in_a_slot(parameter);
  const Interval slots = parameter.slots > 0 ? spec.slots : Interval{0, 1};

  const auto box_of = [&](std::int64_t member) {
    Box box = slice_of(*weights[member], spec);
    if (unit == Unit::elements) return box;
    require_whole_blocks(weights[member]->tensor, box, spec,
                         (member + 1) % in_a_slot == 0 ? nullptr : weights[member + 1]);
    return kBlockFp8.blocks_of(box);
  };

  Shard shard{{}, shape_of(box_of(0)), {}};
  for (std::int64_t member = 1; member < in_a_slot; ++member) shard.shape.at(0) += box_of(member).at(0).size();
  if (weights.front()->padded) shard.shape[0] = spec.vocabulary / spec.ways;
  if (parameter.slots > 0) shard.shape.insert(shard.shape.begin(), slots.size());

  Packer packer(shard);
  for (std::int64_t member = slots.begin * in_a_slot; member < slots.end * in_a_slot; ++member) {
    packer.append(member, box_of(member));
  }
  packer.pad();
  return shard;
}

}  // namespace

Fusions fusions_for(const Model& model, std::string_view engine, std::string_view holder, const Fusions::Facts& facts) {
  if (!Fusions::are_described(model.family(), holder) || std::ssize(model.layers()) != model.dimensions().layers) {
    fail(
        "reshard does not know how {} holds a {} model; convert to hf, which it loads, or describe it under '{}' in a "
        "family. Live updates need no spec",
        engine, model.family().model_type, holder);
  }
  Fusions fusions(model, holder, facts);
  const std::vector<std::string> unwanted = fusions.texts("no_place_for");
  for (const std::string& layer : model.layers()) {
    for (const std::string& name : unwanted) {
      if (model.find(layer + name) == nullptr) continue;
      fail("{}'s {} has no place for {}{}", engine, model.family().architecture, layer, name);
    }
  }
  return fusions;
}

bool is_embedding(const Model& model, const FusedParameter& parameter) {
  return parameter.weights.front() == model.weights().data();
}

FusedParameter as_head(const Model& model, FusedParameter embedding) {
  if (model.aliases().empty()) fail("family '{}' ties its head, but no entry has 'tied_to'", model.family().model_type);
  embedding.name = model.aliases().begin()->first;
  return embedding;
}

void TpSharder::add(const FusedParameter& parameter, Interval stages, const std::function<ShardSpec(int)>& spec) {
  Holders holders;
  for (int rank = 0; rank < tp_ * pp_ * dp_; ++rank) {
    const int stage = rank / tp_ % pp_;
    if (stages.begin <= stage && stage < stages.end) holders[spec(rank / tp_ / pp_ * tp_ + rank % tp_)].push_back(rank);
  }
  add({parameter.name, parameter.dtype}, parameter, holders, Unit::elements);
  if (parameter.dtype != DType::f8_e4m3) return;
  add({parameter.name + std::string(kBlockFp8.scale_suffix), kBlockFp8.scale_type}, parameter, holders, Unit::blocks);
}

void TpSharder::add(const BufferLabel& label, const FusedParameter& parameter, const Holders& holders, Unit unit) {
  std::vector<Tensor> members = tensors_of(parameter.weights);
  if (unit == Unit::blocks) {
    for (Tensor& member : members) member = kBlockFp8.scales_of(member);
  }
  std::vector<Form> forms;
  for (const Weight* weight : std::span(parameter.weights).first(weights_in_a_slot(parameter))) {
    forms.emplace_back(weight->tensor.shape, weight->tp_axis, weight->heads, weight->padded);
  }
  const auto [sharding, is_new] = shardings_.try_emplace({std::move(forms), parameter.slots, holders, unit});
  if (is_new) {
    Sharding made = sharding_of(members);
    for (const auto& [spec, ranks] : holders) made.shards.emplace_back(shard_of(parameter, spec, unit)).ranks = ranks;
    sharding->second = builder_.add_sharding(std::move(made));
  }
  builder_.add_buffer(label, sharding->second, members);
}

}  // namespace reshard::engines
