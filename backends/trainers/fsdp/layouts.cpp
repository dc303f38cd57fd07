#include "backends/trainers/fsdp/layouts.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "backends/models/hub/stacks.h"
#include "backends/models/sharding.h"
#include "backends/trainers/common/source.h"
#include "interface/layout/builder.h"
#include "interface/layout/dtensor.h"

namespace reshard {
namespace fsdp {
namespace {

/// The ranks that hold the same shards.
std::vector<int> replicas(const Mesh& mesh, int shard, int tp) {
  std::vector<int> ranks(mesh.replicate);
  for (int replica = 0; replica < mesh.replicate; ++replica)
    ranks[replica] = (replica * mesh.shard + shard) * mesh.tp + tp;
  return ranks;
}

/// FSDP shards only parameters, so every rank has all of a module's buffer.
void add_whole(LayoutBuilder& builder, const Weight& weight, const Mesh& mesh) {
  std::vector<int> ranks(mesh.ranks());
  std::iota(ranks.begin(), ranks.end(), 0);
  builder.add_buffer(Buffer::holding(weight.tensor, whole(weight.tensor.shape), weight.dtype), ranks);
}

/// The parameters are joined, padded at the end, and cut into equal ranges with no regard for rows.
Sharding flat_sharding(std::span<const Tensor> parameters, const Mesh& mesh) {
  std::vector<Interval> places;
  for (const Tensor& parameter : parameters) {
    const std::int64_t begin = places.empty() ? 0 : places.back().end;
    places.push_back({begin, begin + element_count(parameter.shape)});
  }
  const std::int64_t shard_size = ceil_div(places.back().end, mesh.shard);

  Sharding sharding = sharding_of(parameters);
  for (int shard = 0; shard < mesh.shard; ++shard) {
    Packer packer(sharding.shards.emplace_back(Shard{replicas(mesh, shard, 0), {shard_size}, {}}));
    for (std::size_t member = 0; member < places.size(); ++member) {
      const Interval held = intersect(places[member], Interval{shard * shard_size, (shard + 1) * shard_size});
      if (held.size() == 0) continue;
      const Interval range{held.begin - places[member].begin, held.end - places[member].begin};
      for (Box& box : flat_range(whole(parameters[member].shape), range)) packer.append(member, std::move(box));
    }
    packer.pad();
  }
  return sharding;
}

Sharding parameter_sharding(const Shape& shape, std::optional<std::size_t> tp_axis, const Mesh& mesh) {
  Sharding sharding{{shape}, {}};
  for (int tp = 0; tp < mesh.tp; ++tp) {
    for (int shard = 0; shard < mesh.shard; ++shard) {
      // TP cuts first, and FSDP cuts what TP left.
      std::vector<dtensor::Placement> placements;
      if (tp_axis) placements.push_back({*tp_axis, mesh.tp, tp});
      placements.push_back({0, mesh.shard, shard});
      const Box box = dtensor::LocalShard(shape, std::move(placements)).box();
      sharding.shards.push_back({replicas(mesh, shard, tp), shape_of(box), {{0, box}}});
    }
  }
  return sharding;
}

/// FSDP cuts between experts. TP cuts each of an expert's tensors by itself, as a `_StridedShard` does.
Sharding stack_sharding(const FusedParameter& stack, const Mesh& mesh) {
  Sharding sharding = sharding_of(tensors_of(stack.weights));
  const std::int64_t in_a_slot = std::ssize(stack.weights) / stack.slots;
  for (int tp = 0; tp < mesh.tp; ++tp) {
    std::vector<Box> boxes;
    for (const Weight* weight : std::span(stack.weights).first(in_a_slot)) {
      std::vector<dtensor::Placement> placements;
      if (weight->tp_axis) placements.push_back({*weight->tp_axis, mesh.tp, tp});
      boxes.push_back(dtensor::LocalShard(weight->tensor.shape, std::move(placements)).box());
    }
    for (int shard = 0; shard < mesh.shard; ++shard) {
      const Interval slots = dtensor::LocalShard({stack.slots}, {{0, mesh.shard, shard}}).box()[0];
      Shape shape = shape_of(boxes.front());
      for (const Box& box : std::span(boxes).subspan(1)) shape.at(0) += box.at(0).size();
      shape.insert(shape.begin(), slots.size());
      Packer packer(sharding.shards.emplace_back(Shard{replicas(mesh, shard, tp), shape, {}}));
      for (std::int64_t member = slots.begin * in_a_slot; member < slots.end * in_a_slot; ++member) {
        packer.append(member, boxes[member % in_a_slot]);
      }
    }
  }
  return sharding;
}

}  // namespace

Layout fsdp1_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  std::map<int, std::vector<const Weight*>> units;
  const auto add = [&](const Weight& weight) {
    weight.buffer ? add_whole(builder, weight, mesh) : units[weight.layer].push_back(&weight);
  };
  if (mesh.stacked_experts) {
    for (const FusedParameter& parameter : stacked_parameters(model)) {
      for (const Weight* weight : parameter.weights) add(*weight);
    }
  } else {
    std::ranges::for_each(model.weights(), add);
  }

  std::map<std::vector<Shape>, int> shardings;
  for (const auto& [layer, weights] : units) {
    const std::vector<Tensor> parameters = tensors_of(weights);
    const auto [sharding, is_new] = shardings.try_emplace(sharding_of(parameters).members);
    if (is_new) sharding->second = builder.add_sharding(flat_sharding(parameters, mesh));
    const std::string unit = layer == Weight::kNone ? "" : model.layers()[layer];
    builder.add_buffer({unit + "_flat_param", common_dtype(weights)}, sharding->second, parameters);
  }
  return std::move(builder).build();
}

Layout fsdp2_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  // By the first weight's shape and axis, and the number of weights in a stack.
  std::map<std::tuple<Shape, std::optional<std::size_t>, std::size_t>, int> shardings;
  const auto add = [&](const std::string& name, const Weight& weight) {
    if (weight.buffer) return add_whole(builder, weight, mesh);
    const auto [sharding, is_new] = shardings.try_emplace({weight.tensor.shape, weight.tp_axis, 0});
    if (is_new) sharding->second = builder.add_sharding(parameter_sharding(weight.tensor.shape, weight.tp_axis, mesh));
    builder.add_buffer({name, weight.dtype}, sharding->second, std::span(&weight.tensor, 1));
  };
  if (!mesh.stacked_experts) {
    for (const Weight& weight : model.weights()) add(weight.tensor.name, weight);
    return std::move(builder).build();
  }
  for (const FusedParameter& parameter : stacked_parameters(model)) {
    const Weight& first = *parameter.weights.front();
    if (parameter.slots == 0) {
      add(parameter.name, first);
      continue;
    }
    const auto [sharding, is_new] =
        shardings.try_emplace({first.tensor.shape, first.tp_axis, parameter.weights.size()});
    if (is_new) sharding->second = builder.add_sharding(stack_sharding(parameter, mesh));
    builder.add_buffer({parameter.name, parameter.dtype}, sharding->second, tensors_of(parameter.weights));
  }
  return std::move(builder).build();
}

}  // namespace fsdp

std::unique_ptr<ShardSource> fsdp1_source(const std::filesystem::path& config, const fsdp::Mesh& mesh, int rank,
                                          BufferLookup lookup, std::optional<DType> dtype) try {
  require_sizes({mesh.replicate, mesh.shard, mesh.tp});
  if (mesh.tp > 1) fail("fsdp1_source takes no tensor parallelism, and the mesh has tp={}", mesh.tp);
  return lookup_source(fsdp::fsdp1_layout(trained_model(config, dtype), mesh), rank, std::move(lookup));
} catch (...) {
  rethrow_explained();
}

std::unique_ptr<ShardSource> fsdp2_source(const std::filesystem::path& config, const fsdp::Mesh& mesh, int rank,
                                          BufferLookup lookup, std::optional<DType> dtype) try {
  require_sizes({mesh.replicate, mesh.shard, mesh.tp});
  return lookup_source(fsdp::fsdp2_layout(trained_model(config, dtype), mesh), rank, std::move(lookup));
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
