// Works out which part of each tensor a saved state dict holds.
#include <algorithm>

#include "backends/checkpoints/torch/archive.h"
#include "interface/layout/dtensor.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"

namespace reshard::checkpoints {
namespace {

// Far above what tensor and expert parallelism give, and it bounds the work for one tensor.
constexpr std::int64_t kMaxStripes = 4096;

/// Classes have moved between modules from one release to the next.
std::string_view last_word(std::string_view name) { return name.substr(name.rfind('.') + 1); }

/// A size, or the product of a tuple of them, where a mesh dimension was flattened from several.
std::int64_t product(Value sizes) {
  return sizes.kind() == Pickle::Kind::integer ? sizes.integer() : element_count(sizes.integers());
}

Shape mesh_shape(const Archive& archive, Value mesh) {
  // Before PyTorch 2.10 a mesh was a tensor of ranks.
  if (const std::optional<Value> ranks = mesh.find("mesh")) return archive.tensor(*ranks).shape;
  const Value layout = mesh.at("_layout");
  Shape shape;
  if (const std::optional<Value> axes = layout.find("axes")) {
    for (const Value axis : axes->items()) shape.push_back(product(axis.at("shape")));
  } else if (const Value sizes = layout.at("shape"); sizes.kind() == Pickle::Kind::integer) {
    shape.push_back(sizes.integer());
  } else {
    for (const Value size : sizes.items()) shape.push_back(product(size));
  }
  return shape;
}

/// Releases from 2.10 on can also say outright that mesh dimensions cut an axis in another order than their own.
void require_mesh_order(Value spec) {
  const std::optional<Value> order = spec.find("shard_order");
  if (!order) return;
  for (const Value entry : order->items()) {
    const std::vector<std::int64_t> dimensions = entry.arguments()[1].integers();
    if (!std::ranges::is_sorted(dimensions)) fail("its shard_order {} is not the mesh's", to_string(dimensions));
  }
}

/// The part of a DTensor that the saving rank holds. It is not stored, but follows from the placements.
Box dtensor_box(const Archive& archive, const Shape& shape, Value spec) {
  const Value mesh = spec.at("mesh");
  const std::optional<Value> position = mesh.find("_coordinate_on_dim");
  // A rank outside the mesh holds nothing.
  if (!position && !shape.empty()) return Box(shape.size());
  const Shape sizes = mesh_shape(archive, mesh);
  const std::vector<std::int64_t> coordinate = mesh.at("_coordinate_on_dim").integers();
  const std::vector<Value> placements = spec.at("placements").items();
  if (element_count(sizes) > kMaxRanks || placements.size() != sizes.size() || coordinate.size() != sizes.size() ||
      !std::ranges::equal(coordinate, sizes, [](std::int64_t at, std::int64_t size) { return 0 <= at && at < size; })) {
    fail("it has {} placements for the rank at {} in a mesh of {}", placements.size(), to_string(coordinate),
         to_string(sizes));
  }

  std::vector<dtensor::Placement> cuts;
  std::int64_t stripes = 1;
  for (std::size_t dimension = 0; dimension < placements.size(); ++dimension) {
    const Value placement = placements[dimension];
    const std::string_view kind = last_word(placement.name());
    if (kind == "Replicate") continue;
    if (kind != "Shard" && kind != "_StridedShard") {
      fail("it has the placement {}, and only Replicate, Shard and _StridedShard hold finished weights", kind);
    }
    const std::int64_t axis = placement.at("dim").integer();
    if (axis < -std::ssize(shape) || axis >= std::ssize(shape)) fail("{} has no axis {}", to_string(shape), axis);
    const std::int64_t factor = kind == "Shard" ? 1 : placement.at("split_factor").integer();
    if (factor < 1 || factor > kMaxStripes / stripes) {
      fail("its split_factor {} is below 1, or brings their product above {}", factor, kMaxStripes);
    }
    stripes *= factor;
    cuts.push_back({static_cast<std::size_t>(axis < 0 ? axis + std::ssize(shape) : axis), sizes[dimension],
                    coordinate[dimension], factor});
  }
  if (stripes == 1) require_mesh_order(spec);
  return dtensor::LocalShard(shape, std::move(cuts), /*under_fsdp2=*/true).box();
}

std::vector<StoredBuffer> read_tensor(const Archive& archive, const std::string& name, Value value) {
  if (name.ends_with("_flat_param")) {
    fail("it is a flat parameter of FSDP1's LOCAL_STATE_DICT, which records no names or shapes");
  }
  const std::string_view subclass = last_word(subclass_of(value));
  if (subclass != "DTensor" && subclass != "ShardedTensor") {
    const StoredTensor stored = archive.tensor(value);
    return {stored.holding({name, stored.shape}, whole(stored.shape))};
  }

  // The arguments are (function, class, (class, dtype, shape, ...), state).
  const Value wrapper = value.arguments()[2];
  const Value state = value.arguments()[3];
  const Tensor tensor{name, wrapper[2].integers()};
  static_cast<void>(element_count(tensor.shape));
  if (subclass == "DTensor") {
    const Box box = dtensor_box(archive, tensor.shape, state.at("_spec"));
    return {archive.tensor(state.at("_local_tensor")).holding(tensor, box)};
  }

  std::vector<StoredBuffer> buffers;
  for (const Value shard : state[0].items()) {
    const Value where = shard.at("metadata");
    const Box box = box_within(tensor.shape, where.at("shard_offsets").integers(), where.at("shard_sizes").integers());
    buffers.push_back(archive.tensor(shard.at("tensor")).holding(tensor, box));
  }
  // Name the tensor even so. If no rank has a shard of it, it is then known to be missing.
  if (buffers.empty() && !tensor.shape.empty()) {
    buffers.push_back(
        {Buffer::holding(tensor, Box(tensor.shape.size()), dtype_named(wrapper[1])), {archive.file(), 0}});
  }
  return buffers;
}

}  // namespace

std::vector<StoredBuffer> read_state_dict(const std::filesystem::path& path) {
  return read_archive(path, [&](const Archive& archive) {
    std::vector<StoredBuffer> buffers;
    for (const auto& weight : weights_in(archive.root())) {
      read_or_refuse(buffers, path, weight.first, [&] { return read_tensor(archive, weight.first, weight.second); });
    }
    return buffers;
  });
}

}  // namespace reshard::checkpoints
