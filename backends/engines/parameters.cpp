#include "backends/engines/parameters.h"

#include <algorithm>

#include "backends/models/sharding.h"
#include "interface/quant_scheme.h"

namespace reshard::engines {
namespace {

bool is_of_vocabulary(Role role) { return role == Role::embedding || role == Role::head; }

FusedParameter fused(const Model& model, const Weight& first, const Fusion& fusion) {
  const Slot& slot = first.slot;
  const bool routed = is_routed_expert(slot.role);
  std::vector<const Weight*> weights;
  for (int expert = 0; expert < (routed ? model.dimensions().experts : 1); ++expert) {
    for (const Role role : fusion.roles) {
      weights.push_back(&model.at({role, slot.layer, routed ? expert : Slot::kNone, slot.bias}));
    }
  }
  const std::string& name = first.tensor.name;
  const std::string suffix = routed || slot.role == Role::router_bias ? "" : name.substr(name.rfind('.'));
  return {fmt::format("{}{}{}", name.substr(0, name.find(fusion.replaces)), fusion.name, suffix), weights,
          common_dtype(weights)};
}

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

}  // namespace

std::vector<FusedParameter> fuse(const Model& model, std::span<const Fusion> fusions) {
  std::vector<FusedParameter> parameters;
  for (const Weight& weight : model.weights()) {
    const Slot& slot = weight.slot;
    if (slot.expert > 0) continue;
    const auto fusion = std::ranges::find_if(fusions, [&](const Fusion& entry) {
      return std::ranges::find(entry.roles, slot.role) != entry.roles.end() &&
             std::ranges::all_of(entry.roles, [&](Role role) { return model.find(slot.with(role)) != nullptr; });
    });
    if (fusion == fusions.end()) {
      parameters.push_back({weight.tensor.name, {&weight}, weight.dtype});
    } else if (fusion->roles.front() == slot.role) {
      parameters.push_back(fused(model, weight, *fusion));
    }
  }
  return parameters;
}

void TpSharder::add(const FusedParameter& parameter, Interval stages, const std::function<ShardSpec(int)>& spec) {
  Holders holders;
  for (int rank = 0; rank < tp_ * pp_ * dp_; ++rank) {
    const int stage = rank / tp_ % pp_;
    if (stages.begin <= stage && stage < stages.end) holders[spec(rank / tp_ / pp_ * tp_ + rank % tp_)].push_back(rank);
  }
  add({parameter.name, parameter.dtype}, parameter.weights, holders, Unit::elements);
  if (parameter.dtype != DType::f8_e4m3) return;
  add({parameter.name + std::string(kBlockFp8.scale_suffix), kBlockFp8.scale_type}, parameter.weights, holders,
      Unit::blocks);
}

void TpSharder::add(const BufferLabel& label, std::span<const Weight* const> weights, const Holders& holders,
                    Unit unit) {
  std::vector<Tensor> members = tensors_of(weights);
  if (unit == Unit::blocks) {
    for (Tensor& member : members) member = kBlockFp8.scales_of(member);
  }
  const Slot& slot = weights.front()->slot;
  const auto [sharding, is_new] = shardings_.try_emplace({slot.role, slot.bias, members.size(), holders, unit});
  if (is_new) {
    Sharding made = sharding_of(members);
    for (const auto& [spec, ranks] : holders) made.shards.emplace_back(shard(weights, spec, unit)).ranks = ranks;
    sharding->second = builder_.add_sharding(std::move(made));
  }
  builder_.add_buffer(label, sharding->second, members);
}

Shard TpSharder::shard(std::span<const Weight* const> weights, const ShardSpec& spec, Unit unit) const {
  const Role role = weights.front()->slot.role;
  const bool stacked = is_routed_expert(role);
  const std::int64_t in_a_slot =
      stacked ? std::ranges::count(weights, 0, [](const Weight* weight) { return weight->slot.expert; })
              : std::ssize(weights);
  const Interval slots = stacked ? spec.slots : Interval{0, 1};

  const auto box_of = [&](std::int64_t member) {
    Box box = slice(*weights[member], spec);
    if (unit == Unit::elements) return box;
    require_whole_blocks(weights[member]->tensor, box, spec,
                         (member + 1) % in_a_slot == 0 ? nullptr : weights[member + 1]);
    return kBlockFp8.blocks_of(box);
  };

  Shard shard{{}, shape_of(box_of(0)), {}};
  for (std::int64_t member = 1; member < in_a_slot; ++member) shard.shape[0] += box_of(member)[0].size();
  if (is_of_vocabulary(role)) shard.shape[0] = spec.vocabulary / spec.ways;
  if (stacked) shard.shape.insert(shard.shape.begin(), slots.size());

  Packer packer(shard);
  for (std::int64_t member = slots.begin * in_a_slot; member < slots.end * in_a_slot; ++member) {
    packer.append(member, box_of(member));
  }
  packer.pad();
  return shard;
}

Box TpSharder::slice(const Weight& weight, const ShardSpec& spec) const {
  Box box = whole(weight.tensor.shape);
  const Role role = weight.slot.role;
  const std::optional<std::size_t> axis = parallel_axis(weight.slot);
  if (!axis) return box;
  if (is_of_vocabulary(role)) {
    require_divisible(spec.vocabulary, "rows of the padded vocabulary", spec.key, spec.ways);
    const Interval padded = chunk({0, spec.vocabulary}, spec.ways, spec.part);
    box[0] = {std::min(padded.begin, sizes_.vocabulary), std::min(padded.end, sizes_.vocabulary)};
  } else if ((role == Role::k || role == Role::v) && sizes_.kv_heads < spec.ways) {
    box[0] = chunk(box[0], sizes_.kv_heads, spec.part / (spec.ways / sizes_.kv_heads));
  } else {
    require_divisible(weight.tensor, *axis, spec.key, spec.ways);
    box[*axis] = chunk(box[*axis], spec.ways, spec.part);
  }
  return box;
}

}  // namespace reshard::engines
