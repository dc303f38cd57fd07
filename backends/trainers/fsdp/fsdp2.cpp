#include <map>

#include "backends/models/sharding.h"
#include "backends/trainers/common/source.h"
#include "backends/trainers/fsdp/layouts.h"
#include "interface/layout/builder.h"
#include "interface/layout/dtensor.h"

namespace reshard {
namespace fsdp {
namespace {

Sharding parameter_sharding(const Shape& shape, std::optional<std::size_t> tp_axis, const Mesh& mesh) {
  Sharding sharding{{shape}, {}};
  for (int tp = 0; tp < mesh.tp; ++tp) {
    for (int shard = 0; shard < mesh.shard; ++shard) {
      // TP cuts first, and FSDP cuts what TP left.
      std::vector<dtensor::Placement> placements;
      if (tp_axis) placements.push_back({*tp_axis, mesh.tp, tp});
      placements.push_back({0, mesh.shard, shard});
      const Box box = dtensor::LocalShard(shape, std::move(placements)).box();
      sharding.shards.push_back({mesh.replicas(shard, tp), shape_of(box), {{0, box}}});
    }
  }
  return sharding;
}

}  // namespace

Layout fsdp2_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  std::map<std::pair<Shape, std::optional<std::size_t>>, int> shardings;
  for (const auto& [tensor, slot, dtype] : model.weights()) {
    if (slot.role == Role::router_bias) {
      builder.add_buffer(Buffer::holding(tensor, whole(tensor.shape), dtype), mesh.everyone());
      continue;
    }
    const auto [sharding, is_new] = shardings.try_emplace({tensor.shape, parallel_axis(slot)});
    if (is_new) sharding->second = builder.add_sharding(parameter_sharding(tensor.shape, parallel_axis(slot), mesh));
    builder.add_buffer({tensor.name, dtype}, sharding->second, std::span(&tensor, 1));
  }
  return std::move(builder).build();
}

}  // namespace fsdp

std::unique_ptr<ShardSource> fsdp2_source(const std::filesystem::path& config, const fsdp::Mesh& mesh, int rank,
                                          BufferLookup lookup, std::optional<DType> dtype) try {
  require_sizes({mesh.replicate, mesh.shard, mesh.tp});
  return lookup_source(fsdp::fsdp2_layout(trained_model(config, dtype), mesh), rank, std::move(lookup));
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
