#include "backends/files/file_sink.h"

#include <map>

#include "backends/models/cutting.h"
#include "interface/layout_builder.h"

namespace reshard::files {
namespace {

/// One slab of one member of a cut, on every rank that holds so much of it.
struct SlabCut {
  int number = 0;
  std::vector<std::pair<int, std::int64_t>> offsets;  // For each of those ranks, in elements.
};

/// The slabs of each member of `cut`.
std::vector<std::vector<SlabCut>> slab_cuts(const Cut& cut, std::int64_t slab_elements, LayoutBuilder& builder) {
  std::vector<std::vector<Cut>> drafts(cut.members.size());
  std::vector<std::vector<SlabCut>> slabs(cut.members.size());
  for (const Share& share : cut.shares) {
    for (const Part& part : share.parts) {
      if (part.strides != row_major(shape_of(part.box)))
        fail("a layout with strided pieces cannot be written to files");
      const std::int64_t elements = element_count(part.box);
      for (std::int64_t slab = 0; slab * slab_elements < elements; ++slab) {
        if (slab == std::ssize(drafts[part.member])) {
          drafts[part.member].push_back({{cut.members[part.member]}, {}});
          slabs[part.member].emplace_back();
        }
        const Interval range{slab * slab_elements, std::min(elements, (slab + 1) * slab_elements)};
        Packer packer(drafts[part.member][slab].shares.emplace_back(Share{share.ranks, {range.size()}, {}}));
        for (Box& box : flat_range(part.box, range)) packer.append(0, std::move(box));
        for (const int rank : share.ranks)
          slabs[part.member][slab].offsets.emplace_back(rank, part.offset + range.begin);
      }
    }
  }
  for (std::size_t member = 0; member < slabs.size(); ++member) {
    if (slabs[member].empty()) {
      // A tensor with no elements must still have a place, or it would count as unused.
      const int rank = cut.shares.front().ranks.front();
      drafts[member].push_back({{cut.members[member]}, {{{rank}, {0}, {}}}});
      slabs[member].push_back({0, {{rank, 0}}});
    }
    for (std::size_t slab = 0; slab < slabs[member].size(); ++slab) {
      slabs[member][slab].number = builder.add_cut(std::move(drafts[member][slab]));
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
  std::map<std::pair<int, std::int64_t>, std::vector<std::vector<SlabCut>>> known;
  for (const BufferRow& row : tables.buffers) {
    const std::int64_t size = size_of(row.label.dtype);
    const auto [slabs, is_new] = known.try_emplace({row.cut, size});
    if (is_new) slabs->second = slab_cuts(tables.cuts[row.cut], ceil_div(slab_bytes, size), builder);
    for (std::size_t member = 0; member < row.tensors.size(); ++member) {
      for (const SlabCut& slab : slabs->second[member]) {
        builder.add_buffer({row.label.name, row.label.dtype, Delivery::tensors}, slab.number,
                           std::span(&tables.tensors[row.tensors[member]], 1));
        for (const auto& [rank, offset] : slab.offsets) origins[rank].push_back({buffers_seen[rank], offset * size});
      }
    }
    for (const Share& share : tables.cuts[row.cut].shares) {
      for (const int rank : share.ranks) ++buffers_seen[rank];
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
  if (progress_) progress_(bytes);
}

}  // namespace reshard::files
