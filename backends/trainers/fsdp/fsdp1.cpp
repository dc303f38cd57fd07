#include <map>

#include "backends/models/sharding.h"
#include "backends/trainers/common/source.h"
#include "backends/trainers/fsdp/layouts.h"
#include "interface/layout/builder.h"

namespace reshard {
namespace fsdp {
namespace {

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
    Packer packer(sharding.shards.emplace_back(Shard{mesh.replicas(shard, 0), {shard_size}, {}}));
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

}  // namespace

Layout fsdp1_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  std::map<int, std::vector<const Weight*>> units;
  for (const Weight& weight : model.weights()) {
    if (weight.slot.role == Role::router_bias) {
      builder.add_buffer(Buffer::holding(weight.tensor, whole(weight.tensor.shape), weight.dtype), mesh.everyone());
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

}  // namespace fsdp

std::unique_ptr<ShardSource> fsdp1_source(const std::filesystem::path& config, const fsdp::Mesh& mesh, int rank,
                                          BufferLookup lookup, std::optional<DType> dtype) try {
  require_sizes({mesh.replicate, mesh.shard, mesh.tp});
  if (mesh.tp > 1) fail("fsdp1_source takes no tensor parallelism, and the mesh has tp={}", mesh.tp);
  return lookup_source(fsdp::fsdp1_layout(trained_model(config, dtype), mesh), rank, std::move(lookup));
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
