#include "backends/checkpoints/safetensors/file_sink.h"

#include <map>

#include "backends/models/sharding.h"
#include "interface/layout/builder.h"

namespace reshard::checkpoints {
namespace {

/// One slab of one member of a sharding, on every rank that holds so much of it.
struct SlabSharding {
  int number = 0;
  std::vector<std::pair<int, std::int64_t>> offsets;  // For each of those ranks, in elements.
};

/// The slabs of each member of `sharding`.
std::vector<std::vector<SlabSharding>> slab_shardings(const Sharding& sharding, std::int64_t slab_elements,
                                                      LayoutBuilder& builder) {
  std::vector<std::vector<Sharding>> drafts(sharding.members.size());
  std::vector<std::vector<SlabSharding>> slabs(sharding.members.size());
  for (const Shard& shard : sharding.shards) {
    for (const Slice& slice : shard.slices) {
      if (slice.strides != row_major(shape_of(slice.box)))
        fail("a layout with strided pieces cannot be written to files");
      const std::int64_t elements = element_count(slice.box);
      for (std::int64_t slab = 0; slab * slab_elements < elements; ++slab) {
        if (slab == std::ssize(drafts[slice.member])) {
          drafts[slice.member].push_back({{sharding.members[slice.member]}, {}});
          slabs[slice.member].emplace_back();
        }
        const Interval range{slab * slab_elements, std::min(elements, (slab + 1) * slab_elements)};
        Packer packer(drafts[slice.member][slab].shards.emplace_back(Shard{shard.ranks, {range.size()}, {}}));
        for (Box& box : flat_range(slice.box, range)) packer.append(0, std::move(box));
        for (const int rank : shard.ranks)
          slabs[slice.member][slab].offsets.emplace_back(rank, slice.offset + range.begin);
      }
    }
  }
  for (std::size_t member = 0; member < slabs.size(); ++member) {
    if (slabs[member].empty()) {
      // A tensor with no elements must still have a place, or it would count as unused.
      const int rank = sharding.shards.front().ranks.front();
      drafts[member].push_back({{sharding.members[member]}, {{{rank}, {0}, {}}}});
      slabs[member].push_back({0, {{rank, 0}}});
    }
    for (std::size_t slab = 0; slab < slabs[member].size(); ++slab) {
      slabs[member][slab].number = builder.add_sharding(std::move(drafts[member][slab]));
    }
  }
  return slabs;
}

}  // namespace

Slabs cut_into_slabs(const Layout& layout, std::int64_t slab_bytes) {
  const LayoutTables& tables = tables_of(layout);
  LayoutBuilder builder(tables.ranks);
  std::vector<std::vector<Slabs::Origin>> origins(tables.ranks);
  std::vector<std::size_t> buffers_seen(tables.ranks);
  std::map<std::pair<int, std::int64_t>, std::vector<std::vector<SlabSharding>>> known;
  for (const BufferRow& row : tables.buffers) {
    const std::int64_t size = size_of(row.label.dtype);
    const auto [slabs, is_new] = known.try_emplace({row.sharding, size});
    if (is_new) slabs->second = slab_shardings(tables.shardings[row.sharding], ceil_div(slab_bytes, size), builder);
    for (std::size_t member = 0; member < row.tensors.size(); ++member) {
      for (const SlabSharding& slab : slabs->second[member]) {
        builder.add_buffer({row.label.name, row.label.dtype, Delivery::tensors}, slab.number,
                           std::span(&tables.tensors[row.tensors[member]], 1));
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
