#include "backends/checkpoints/safetensors/file_sink.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "interface/layout/builder.h"
#include "interface/layout/geometry.h"

namespace reshard::checkpoints {
namespace {

/// Slices whose stretches of their buffer overlap. Most lie by themselves.
struct SliceGroup {
  Interval extent;
  std::vector<const Slice*> slices;
};

std::vector<SliceGroup> groups_of(const Shard& shard) {
  std::vector<const Slice*> sorted;
  for (const Slice& slice : shard.slices) sorted.push_back(&slice);
  std::ranges::sort(sorted, {}, &Slice::offset);
  std::vector<SliceGroup> groups;
  for (const Slice* slice : sorted) {
    std::int64_t end = slice->offset + 1;
    for (std::size_t axis = 0; axis < slice->box.size(); ++axis)
      end += (slice->box[axis].size() - 1) * slice->strides[axis];
    if (groups.empty() || groups.back().extent.end <= slice->offset) groups.push_back({{slice->offset, end}, {}});
    groups.back().extent.end = std::max(groups.back().extent.end, end);
    groups.back().slices.push_back(slice);
  }
  return groups;
}

/// Appends what `slice` has in `range` of its buffer, with offsets that count from the start of that.
void append_within(const Slice& slice, Interval range, std::vector<Slice>& parts) {
  std::vector<std::size_t> axes(slice.box.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](std::size_t axis) { return slice.strides[axis]; });
  const auto count_before = [&](std::int64_t place) -> std::int64_t {
    std::int64_t rest = place - 1 - slice.offset;
    if (rest < 0) return 0;
    std::int64_t last = 0;
    for (const std::size_t axis : axes) {
      const std::int64_t size = slice.box[axis].size();
      const std::int64_t steps = std::min(rest / std::max<std::int64_t>(slice.strides[axis], 1), size - 1);
      last = last * size + steps;
      rest -= steps * slice.strides[axis];
    }
    return last + 1;
  };
  Box in_memory_order;
  for (const std::size_t axis : axes) in_memory_order.push_back(slice.box[axis]);
  for (const Box& box : flat_range(in_memory_order, {count_before(range.begin), count_before(range.end)})) {
    Slice& part = parts.emplace_back(slice);
    for (std::size_t place = 0; place < axes.size(); ++place) part.box[axes[place]] = box[place];
    part.offset += offset_within(slice.box, slice.strides, part.box) - range.begin;
  }
}

/// The stretch `range` of a group of `shard`, as a shard of just `members`, which are in order.
Shard slab_of(const Shard& shard, const SliceGroup& group, Interval range, const std::vector<int>& members) {
  Shard slab{shard.ranks, {range.size()}, {}};
  for (const Slice* slice : group.slices) append_within(*slice, range, slab.slices);
  for (Slice& slice : slab.slices)
    slice.member = static_cast<int>(std::ranges::lower_bound(members, slice.member) - members.begin());
  for (const Interval& padding : shard.padding) {
    const Interval shared = intersect(padding, range);
    if (shared.size() > 0) slab.padding.push_back({shared.begin - range.begin, shared.end - range.begin});
  }
  return slab;
}

/// One slab of some members of a sharding, on every rank that holds so much of them.
struct SlabSharding {
  std::vector<Shard> shards = {};
  std::vector<std::pair<int, std::int64_t>> offsets = {};  // For each of those ranks, in elements.
  int number = 0;
};

/// By the members that they have, in order.
using SlabShardings = std::map<std::vector<int>, std::vector<SlabSharding>>;

SlabShardings slab_shardings(const Sharding& sharding, std::int64_t slab_elements, LayoutBuilder& builder) {
  SlabShardings all;
  std::vector<bool> is_held(sharding.members.size());
  for (const Shard& shard : sharding.shards) {
    std::map<std::vector<int>, std::size_t> used;
    for (const SliceGroup& group : groups_of(shard)) {
      std::vector<int> members;
      for (const Slice* slice : group.slices) is_held[members.emplace_back(slice->member)] = true;
      std::ranges::sort(members);
      members.erase(std::unique(members.begin(), members.end()), members.end());
      std::vector<SlabSharding>& slabs = all[members];
      for (std::int64_t first = group.extent.begin; first < group.extent.end; first += slab_elements) {
        if (used[members] == slabs.size()) slabs.emplace_back();
        SlabSharding& slab = slabs[used[members]++];
        slab.shards.push_back(
            slab_of(shard, group, {first, std::min(group.extent.end, first + slab_elements)}, members));
        for (const int rank : shard.ranks) slab.offsets.emplace_back(rank, first);
      }
    }
  }
  // A tensor with no elements must still have a place, or it would count as unused.
  const int rank = sharding.shards.front().ranks.front();
  for (int member = 0; member < std::ssize(is_held); ++member) {
    if (!is_held[member]) all[{member}].push_back({{{{rank}, {0}, {}}}, {{rank, 0}}});
  }
  for (auto& [members, slabs] : all) {
    std::vector<Shape> shapes;
    for (const int member : members) shapes.push_back(sharding.members[member]);
    for (SlabSharding& slab : slabs) slab.number = builder.add_sharding({shapes, std::move(slab.shards)});
  }
  return all;
}

}  // namespace

Slabs cut_into_slabs(const Layout& layout, std::int64_t slab_bytes) {
  const LayoutTables& tables = tables_of(layout);
  LayoutBuilder builder(tables.ranks);
  std::vector<std::vector<Slabs::Origin>> origins(tables.ranks);
  std::vector<std::size_t> buffers_seen(tables.ranks);
  std::map<std::pair<int, std::int64_t>, SlabShardings> known;
  for (const BufferRow& row : tables.buffers) {
    const std::int64_t size = size_of(row.label.dtype);
    const auto [slabs, is_new] = known.try_emplace({row.sharding, size});
    if (is_new) slabs->second = slab_shardings(tables.shardings[row.sharding], ceil_div(slab_bytes, size), builder);
    for (const auto& [members, of_members] : slabs->second) {
      std::vector<Tensor> tensors;
      for (const int member : members) tensors.push_back(tables.tensors[row.tensors[member]]);
      for (const SlabSharding& slab : of_members) {
        builder.add_buffer({row.label.name, row.label.dtype, Delivery::tensors}, slab.number, tensors);
        for (const auto& [rank, offset] : slab.offsets) origins[rank].push_back({buffers_seen[rank], offset * size});
      }
    }
    for (const Shard& shard : tables.shardings[row.sharding].shards) {
      for (const int rank : shard.ranks) ++buffers_seen[rank];
    }
  }
  return {std::move(builder).build(), std::move(origins)};
}

void FileSink::take(const TensorGroup& group) {
  std::int64_t bytes = 0;
  for (const TensorGroup::Entry& entry : group.entries) {
    const Slabs::Origin& origin = slabs_.origins[rank_][entry.index];
    writer_.write(origin.buffer, origin.offset, entry.bytes);
    bytes += std::ssize(entry.bytes);
  }
  writer_.flush();
  progress_(bytes);
}

}  // namespace reshard::checkpoints
