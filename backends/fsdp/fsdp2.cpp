#include "backends/fsdp/fsdp2.h"

#include <map>

#include "backends/models/cutting.h"
#include "interface/layout_builder.h"

namespace reshard::fsdp {
namespace {

Cut parameter_cut(const Shape& shape, std::optional<std::size_t> tp_axis, const Mesh& mesh) {
  Cut cut{{shape}, {}};
  for (int tp = 0; tp < mesh.tp; ++tp) {
    for (int shard = 0; shard < mesh.shard; ++shard) {
      // TP cuts first, and FSDP cuts what TP left.
      std::vector<Sharding> shardings;
      if (tp_axis) shardings.push_back({*tp_axis, mesh.tp, tp});
      shardings.push_back({0, mesh.shard, shard});
      const Box box = local_box(shape, shardings);
      cut.shares.push_back({mesh.replicas(shard, tp), shape_of(box), {{0, box}}});
    }
  }
  return cut;
}

}  // namespace

std::vector<Sharding> in_order(std::span<const Placement> placements) {
  std::vector<Sharding> order;
  for (auto placement = placements.rbegin(); placement != placements.rend(); ++placement) {
    auto place = order.begin();
    std::int64_t parts = 1;
    for (; parts < placement->split_factor && place != order.end(); ++place) {
      if (place->axis == placement->sharding.axis) parts *= place->parts;
    }
    if (parts != placement->split_factor) {
      fail("_StridedShard(dim={}, split_factor={}) does not follow from the other placements", placement->sharding.axis,
           placement->split_factor);
    }
    order.insert(place, placement->sharding);
  }
  return order;
}

Box local_box(const Shape& shape, std::span<const Sharding> shardings) {
  Box box = whole(shape);
  for (const auto& [axis, parts, index] : shardings) box.at(axis) = chunk(box.at(axis), parts, index);
  return box;
}

Layout fsdp2_layout(const Model& model, const Mesh& mesh) {
  LayoutBuilder builder(mesh.ranks());
  std::map<std::pair<Shape, std::optional<std::size_t>>, int> cuts;
  for (const auto& [tensor, slot, dtype] : model.weights()) {
    if (slot.role == Role::router_bias) {
      builder.add_buffer(Buffer::holding(tensor, whole(tensor.shape), dtype), mesh.everyone());
      continue;
    }
    const auto [cut, is_new] = cuts.try_emplace({tensor.shape, parallel_axis(slot)});
    if (is_new) cut->second = builder.add_cut(parameter_cut(tensor.shape, parallel_axis(slot), mesh));
    builder.add_buffer({tensor.name, dtype}, cut->second, std::span(&tensor, 1));
  }
  return std::move(builder).build();
}

}  // namespace reshard::fsdp
