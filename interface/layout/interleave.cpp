#include "interface/layout/interleave.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include <fmt/format.h>

#include "interface/layout/builder.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// `sharding` where the slices of each member have its one of `interleaves`.
Sharding interleave_sharding(Sharding sharding, std::span<const Interleave> interleaves) {
  for (Shard& shard : sharding.shards) {
    std::vector<Slice> slices;
    for (const Slice& slice : shard.slices) {
      std::ranges::move(with_interleave(slice, interleaves[slice.member]), std::back_inserter(slices));
    }
    shard.slices = std::move(slices);
  }
  return sharding;
}

/// `interleaves` has one for each tensor. Buffers and tensors keep their numbers.
Layout interleave_layout(const Layout& layout, std::span<const Interleave> interleaves) {
  const LayoutTables& tables = tables_of(layout);
  LayoutBuilder builder(tables.ranks);
  std::map<std::pair<int, std::vector<Interleave>>, int> shardings;
  for (const BufferRow& row : tables.buffers) {
    std::vector<Interleave> of_members;
    std::vector<Tensor> members;
    for (const int tensor : row.tensors) {
      of_members.push_back(interleaves[tensor]);
      members.push_back(tables.tensors[tensor]);
    }
    const auto [sharding, is_new] = shardings.try_emplace({row.sharding, of_members});
    if (is_new)
      sharding->second = builder.add_sharding(interleave_sharding(tables.shardings[row.sharding], of_members));
    builder.add_buffer(row.label, sharding->second, members);
  }
  return std::move(builder).build();
}

}  // namespace

Shape split_shape(Shape shape, Interleave interleave) {
  if (interleave == Interleave()) return shape;
  const auto [axis, ways] = interleave;
  if (axis < 0 || axis >= std::ssize(shape) || ways < 2 || shape[axis] % ways != 0) {
    fail("axis {} of a tensor of shape {} cannot be interleaved {} ways", axis, to_string(shape), ways);
  }
  shape[axis] /= ways;
  shape.insert(shape.begin() + axis + 1, ways);
  static_cast<void>(element_count(shape));
  return shape;
}

Box bounds_of(Box box, Interleave interleave) {
  if (interleave == Interleave()) return box;
  const auto [axis, ways] = interleave;
  box[axis] = {box[axis].begin * ways + box[axis + 1].begin, (box[axis].end - 1) * ways + box[axis + 1].end};
  box.erase(box.begin() + axis + 1);
  return box;
}

std::string to_string(const Box& box, Interleave interleave) {
  const auto [axis, ways] = interleave;
  if (ways == 1 || box[axis].size() == 1 || box[axis + 1].size() == ways) return to_string(bounds_of(box, interleave));
  std::vector<std::string> axes;
  for (const Interval& bounds : bounds_of(box, interleave))
    axes.push_back(fmt::format("{}:{}", bounds.begin, bounds.end));
  const std::int64_t run = box[axis + 1].size();
  axes[axis] += run == 1 ? fmt::format(":{}", ways) : fmt::format(" ({} of every {})", run, ways);
  return fmt::format("[{}]", fmt::join(axes, ", "));
}

Slice slice_with_steps(const Shape& shape, std::span<const Indices> indices, std::int64_t offset, Strides strides) {
  Slice slice{0, {}, offset, std::move(strides)};
  for (std::int64_t axis = 0; const auto& [first, count, step] : indices) {
    if (step == 1 || count <= 1) {
      slice.box.push_back({first, first + count});
    } else {
      if (slice.interleave != Interleave()) {
        fail("a piece has steps along the axes {} and {}, and may along one", slice.interleave.axis, axis);
      }
      slice.interleave = {axis, step};
      static_cast<void>(split_shape(shape, slice.interleave));
      slice.box.insert(slice.box.end(), {{first / step, first / step + count}, {first % step, first % step + 1}});
      if (axis < std::ssize(slice.strides)) slice.strides.insert(slice.strides.begin() + axis + 1, 1);
    }
    ++axis;
  }
  return slice;
}

Interleave common_interleave(const std::string& tensor, Interleave one, Interleave other) {
  if (one.ways > 1 && other.ways > 1 && one != other) {
    fail("{} is interleaved both {} ways along axis {} and {} ways along axis {}; give one of those as plain boxes",
         tensor, one.ways, one.axis, other.ways, other.axis);
  }
  return one.ways > 1 ? one : other;
}

std::vector<Slice> with_interleave(const Slice& slice, Interleave interleave) {
  if (slice.interleave == interleave) return {slice};
  const auto [axis, ways] = interleave;
  const Interval indices = slice.box[axis];
  const std::int64_t stride = indices.size() > 1 ? slice.strides[axis] : 1;
  std::vector<Slice> slices;
  for (const Box& split : flat_range({{0, ceil_div(indices.end, ways)}, {0, ways}}, indices)) {
    Slice& part = slices.emplace_back(slice);
    part.interleave = interleave;
    part.offset += (split[0].begin * ways + split[1].begin - indices.begin) * stride;
    part.box[axis] = split[1];
    part.box.insert(part.box.begin() + axis, split[0]);
    part.strides[axis] = stride;
    part.strides.insert(part.strides.begin() + axis, stride * std::min(ways, indices.size()));
  }
  return slices;
}

Layout with_uniform_interleaves(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  return tables.interleaves.empty() ? layout : interleave_layout(layout, tables.interleaves);
}

Layout with_interleaves_of(const Layout& other, const Layout& layout) {
  const LayoutTables& theirs = tables_of(other);
  if (theirs.interleaves.empty()) return layout;
  std::unordered_map<std::string_view, int> numbers;
  for (int number = 0; number < std::ssize(theirs.tensors); ++number)
    numbers.emplace(theirs.tensors[number].name, number);

  std::vector<Interleave> interleaves;
  for (const Tensor& tensor : layout.tensors()) {
    const Interleave own = tables_of(layout).interleave_of(static_cast<int>(interleaves.size()));
    const auto found = numbers.find(tensor.name);
    // The proof refuses a tensor that has two shapes.
    const bool is_shared = found != numbers.end() && theirs.tensors[found->second] == tensor;
    interleaves.push_back(is_shared ? common_interleave(tensor.name, own, theirs.interleaves[found->second]) : own);
  }
  return interleave_layout(layout, interleaves);
}

}  // namespace reshard
