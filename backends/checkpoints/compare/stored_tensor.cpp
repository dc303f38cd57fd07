#include "backends/checkpoints/compare/stored_tensor.h"

#include <algorithm>
#include <cstring>

#include <Eigen/Core>

#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"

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

template <class Value>
void add_to_row(std::byte* row, std::int64_t length, float addend) {
  Eigen::Map<Eigen::Array<Value, Eigen::Dynamic, 1>> values(reinterpret_cast<Value*>(row), length);
  values = (values.template cast<float>() + addend).template cast<Value>();
}

/// `count` elements of `kSize` bytes, between steps that count elements.
template <std::int64_t kSize>
void copy_elements(const std::byte* from, std::int64_t from_step, std::byte* to, std::int64_t to_step,
                   std::int64_t count) {
  for (std::int64_t at = 0; at < count; ++at)
    std::memcpy(to + at * to_step * kSize, from + at * from_step * kSize, kSize);
}

}  // namespace

StoredTensor with_interleave(const StoredTensor& tensor, Interleave interleave) {
  StoredTensor split{tensor.dtype, tensor.shape, interleave, {}};
  for (const std::vector<StoredSlice>& replicas : tensor.regions) {
    const std::size_t first = split.regions.size();
    for (const StoredSlice& stored : replicas) {
      std::vector<Slice> parts = with_interleave(stored.slice, interleave);
      split.regions.resize(first + parts.size());
      for (std::size_t part = 0; part < parts.size(); ++part) {
        split.regions[first + part].push_back({stored.rank, std::move(parts[part]), stored.place});
      }
    }
  }
  return split;
}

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
  StoredTensor stored{types_[tensor], shape(tensor), tensors_.tables().interleave_of(tensor), {}};
  for (const TensorIndex::Region& region : tensors_.regions_of(tensor)) {
    std::vector<StoredSlice>& replicas = stored.regions.emplace_back();
    for (const auto& [rank, use, slice] : region.replicas) {
      const auto position = std::ranges::lower_bound(rows_[rank], tensors_.rows_of(tensor)[use]) - rows_[rank].begin();
      replicas.push_back({rank, *slice, &checkpoint_.places[rank][position]});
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
    if (std::optional<Box> shared = intersect(stored.slice.box, box)) {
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
  read_held(stored, box);
  if (stored.slice.addend != 0) add_constant(box, stored.slice.addend);
}

void StoredBox::add_constant(const Box& box, float addend) {
  const auto add = dtype_ == DType::bf16  ? add_to_row<Eigen::bfloat16>
                   : dtype_ == DType::f16 ? add_to_row<Eigen::half>
                                          : add_to_row<float>;
  for_each_row(box, [&](const Index& index) {
    add(&bytes_[offset_of(index, box_, strides_) * size_of(dtype_)], row_length(box), addend);
  });
}

void StoredBox::read_held(const StoredSlice& stored, const Box& box) {
  const Slice& slice = stored.slice;
  const std::int64_t elements = element_count(box);
  const std::int64_t spanned = extent(box, slice.strides);
  if (spanned > std::max(kWasteFactor * elements, kSmallestRead)) {
    const std::size_t axis = outermost_axis(box, slice.strides);
    Box half = box;
    for (const int index : {0, 1}) {
      half[axis] = chunk(box[axis], 2, index);
      read_held(stored, half);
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
  const Strides& strides = stored.slice.strides;
  const std::int64_t size = size_of(dtype_);
  const auto copy = size == 1   ? copy_elements<1>
                    : size == 2 ? copy_elements<2>
                    : size == 4 ? copy_elements<4>
                                : copy_elements<8>;
  // Rows are made long by leaving out the axes of one index, and joining those that have no gap between them.
  Box rows;
  Strides from_strides;
  Strides to_strides;
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    const std::int64_t count = box[axis].size();
    if (count == 1) continue;
    if (rows.empty() || from_strides.back() != count * strides[axis] || to_strides.back() != count * strides_[axis]) {
      rows.push_back({0, 1});
      from_strides.emplace_back();
      to_strides.emplace_back();
    }
    rows.back().end *= count;
    from_strides.back() = strides[axis];
    to_strides.back() = strides_[axis];
  }
  const std::int64_t length = row_length(rows);
  const std::int64_t from_step = rows.empty() ? 1 : from_strides.back();
  const std::int64_t to_step = rows.empty() ? 1 : to_strides.back();
  std::byte* const corner = &bytes_[offset_within(box_, strides_, box) * size];
  for_each_row(rows, [&](const Index& index) {
    const std::byte* from = &scratch_[offset_of(index, rows, from_strides) * size];
    std::byte* to = corner + offset_of(index, rows, to_strides) * size;
    if (from_step == 1 && to_step == 1) {
      std::memcpy(to, from, length * size);
    } else {
      copy(from, from_step, to, to_step, length);
    }
  });
}

}  // namespace reshard
