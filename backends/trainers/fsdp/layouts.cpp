#include "backends/trainers/fsdp/layouts.h"

#include <map>
#include <numeric>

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

}  // namespace

Layout fsdp1_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  std::map<int, std::vector<const Weight*>> units;
  for (const Weight& weight : model.weights()) {
    if (weight.slot.role == Role::router_bias) {
      add_whole(builder, weight, mesh);
    } else {
      units[weight.slot.layer].push_back(&weight);
    }
  }

  std::map<std::vector<Shape>, int> shardings;
  for (const auto& [layer, weights] : units) {
    const std::vector<Tensor> parameters = tensors_of(weights);
    const auto [sharding, is_new] = shardings.try_emplace(sharding_of(parameters).members);
    if (is_new) sharding->second = builder.add_sharding(flat_sharding(parameters, mesh));
    const std::string unit = layer == Slot::kNone ? "" : fmt::format("model.layers.{}.", layer);
    builder.add_buffer({unit + "_flat_param", common_dtype(weights)}, sharding->second, parameters);
  }
  return std::move(builder).build();
}

Layout fsdp2_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  std::map<std::pair<Shape, std::optional<std::size_t>>, int> shardings;
  for (const auto& [tensor, slot, dtype] : model.weights()) {
    if (slot.role == Role::router_bias) {
      add_whole(builder, {tensor, slot, dtype}, mesh);
      continue;
    }
    const auto [sharding, is_new] = shardings.try_emplace({tensor.shape, parallel_axis(slot)});
    if (is_new) sharding->second = builder.add_sharding(parameter_sharding(tensor.shape, parallel_axis(slot), mesh));
    builder.add_buffer({tensor.name, dtype}, sharding->second, std::span(&tensor, 1));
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
