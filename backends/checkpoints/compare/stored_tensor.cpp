#include "backends/checkpoints/compare/stored_tensor.h"

#include <algorithm>
#include <cstring>

#include "interface/layout/geometry.h"

namespace reshard {
namespace {

// One read may take in this much more than is wanted, which is cheaper than many small reads.
constexpr std::int64_t kWasteFactor = 4;
constexpr std::int64_t kSmallestRead = 2048;

/// How many elements lie from the first of `box` to its last.
std::int64_t extent(const Box& box, const Strides& strides) {
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < box.size(); ++axis) elements += (box[axis].size() - 1) * strides[axis];
  return elements;
}

bool step_alike(const Box& box, const Strides& a, const Strides& b) {
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    if (box[axis].size() > 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

std::size_t outermost_axis(const Box& box, const Strides& strides) {
  const auto reach = [&](std::size_t axis) { return box[axis].size() > 1 ? strides[axis] : -1; };
  std::size_t outermost = 0;
  for (std::size_t axis = 1; axis < box.size(); ++axis) {
    if (reach(axis) > reach(outermost)) outermost = axis;
  }
  return outermost;
}

}  // namespace

StoredIndex::StoredIndex(const checkpoints::Checkpoint& checkpoint)
    : checkpoint_(checkpoint), tensors_(checkpoint.layout), types_(stored_types(checkpoint.layout)) {
  for (const Tensor& tensor : checkpoint.layout.tensors()) numbers_.emplace(tensor.name, numbers_.size());
  for (int rank = 0; rank < checkpoint.layout.ranks(); ++rank) {
    std::vector<int>& rows = rows_.emplace_back();
    for (const LocalBuffer& buffer : local_buffers(checkpoint.layout, rank)) rows.push_back(buffer.index);
  }
}

std::optional<int> StoredIndex::find(std::string_view name) const {
  const auto entry = numbers_.find(name);
  return entry == numbers_.end() ? std::nullopt : std::optional(entry->second);
}

StoredTensor StoredIndex::at(int tensor) const {
  StoredTensor stored{types_[tensor], shape(tensor), {}};
  for (const TensorIndex::Region& region : tensors_.regions_of(tensor)) {
    std::vector<StoredSlice>& replicas = stored.regions.emplace_back();
    for (const auto& [rank, use, slice] : region.replicas) {
      const auto position = std::ranges::lower_bound(rows_[rank], tensors_.rows_of(tensor)[use]) - rows_[rank].begin();
      replicas.push_back({rank, slice, &checkpoint_.places[rank][position]});
    }
  }
  return stored;
}

void StoredBox::read(const StoredTensor& tensor, const Box& box) {
  box_ = box;
  strides_ = row_major(shape_of(box));
  dtype_ = tensor.dtype;
  bytes_.resize(element_count(box) * size_of(dtype_));
  origins_.clear();
  for (std::size_t region = 0; region < tensor.regions.size(); ++region) {
    const StoredSlice& stored = tensor.regions[region].front();
    if (std::optional<Box> shared = intersect(stored.slice->box, box)) {
      fill(stored, *shared);
      origins_.push_back({&stored, std::move(*shared), region});
    }
  }
}

bool StoredBox::read_replica(const StoredTensor& tensor, const StoredBox& first, std::size_t replica) {
  const auto has_it = [&](const Origin& origin) { return replica < tensor.regions[origin.region].size(); };
  if (std::ranges::none_of(first.origins_, has_it)) return false;
  *this = first;
  for (Origin& origin : origins_) {
    if (!has_it(origin)) continue;
    origin.stored = &tensor.regions[origin.region][replica];
    fill(*origin.stored, origin.box);
  }
  return true;
}

bool StoredBox::has_bytes_of(const StoredBox& other) const {
  return dtype_ == other.dtype_ && std::memcmp(bytes_.data(), other.bytes_.data(), bytes_.size()) == 0;
}

void StoredBox::fill(const StoredSlice& stored, const Box& box) {
  const Slice& slice = *stored.slice;
  const std::int64_t elements = element_count(box);
  const std::int64_t spanned = extent(box, slice.strides);
  if (spanned > std::max(kWasteFactor * elements, kSmallestRead)) {
    const std::size_t axis = outermost_axis(box, slice.strides);
    Box half = box;
    for (const int index : {0, 1}) {
      half[axis] = chunk(box[axis], 2, index);
      fill(stored, half);
    }
    return;
  }

  const std::int64_t size = size_of(dtype_);
  const std::int64_t start =
      stored.place->offset + (slice.offset + offset_within(slice.box, slice.strides, box)) * size;
  if (spanned == elements && step_alike(box, slice.strides, strides_)) {
    const std::int64_t offset = offset_within(box_, strides_, box);
    return stored.place->file->read(start, std::span(bytes_).subspan(offset * size, elements * size));
  }
  scratch_.resize(spanned * size);
  stored.place->file->read(start, scratch_);
  gather(stored, box);
}

/// Moves `box` from the scratch, where it lies as in its file, to its place.
void StoredBox::gather(const StoredSlice& stored, const Box& box) {
  const Strides& strides = stored.slice->strides;
  const std::int64_t size = size_of(dtype_);
  const std::int64_t length = row_length(box);
  const std::int64_t step = box.empty() ? 1 : strides.back();
  for_each_row(box, [&](const Index& index) {
    const std::byte* from = &scratch_[offset_of(index, box, strides) * size];
    std::byte* to = &bytes_[offset_of(index, box_, strides_) * size];
    if (step == 1) {
      std::memcpy(to, from, length * size);
    } else {
      for (std::int64_t at = 0; at < length; ++at) std::memcpy(to + at * size, from + at * step * size, size);
    }
  });
}

}  // namespace reshard
