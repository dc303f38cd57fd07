#include <algorithm>
#include <map>
#include <numeric>

#include <reshard/layout.h>

#include "interface/layout/builder.h"
#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

Layout line_up(const std::vector<std::vector<Buffer>>& ranks) {
  LayoutBuilder builder(std::ssize(ranks));
  std::vector<LayoutBuilder::Row> rows;
  RowAligner lines;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    lines.start_list();
    for (const Buffer& buffer : ranks[rank]) {
      const std::size_t row = lines.place(label_of(buffer));
      if (row == rows.size()) rows.push_back({label_of(buffer)});
      builder.hold(rows[row], {&rank, 1}, buffer);
    }
  }
  for (LayoutBuilder::Row& row : rows) builder.add_buffer(std::move(row));
  return std::move(builder).build();
}

}  // namespace

Buffer Buffer::holding(const Tensor& tensor, const Box& box, DType dtype) {
  return {tensor.name, dtype, shape_of(box), {{tensor, box}}};
}

std::int64_t Buffer::bytes() const { return element_count(shape) * size_of(dtype); }

std::int64_t LocalBuffer::bytes() const { return element_count(shard->shape) * size_of(row->label.dtype); }

Layout::Layout(const std::vector<std::vector<Buffer>>& ranks) try : Layout(line_up(ranks)) {
} catch (...) {
  rethrow_explained();
}

Layout::Layout(std::shared_ptr<const LayoutTables> tables) : tables_(std::move(tables)) {}

int Layout::ranks() const { return tables_->ranks; }

const std::vector<Tensor>& Layout::tensors() const { return tables_->tensors; }

bool Layout::operator==(const Layout& other) const { return tables_->digest == other.tables_->digest; }

std::vector<Buffer> Layout::buffers(int rank) const {
  std::vector<Buffer> buffers;
  for (const auto& [index, row, shard] : local_buffers(*this, rank)) {
    std::vector<Piece> pieces;
    for (const Slice& slice : shard->slices) {
      pieces.push_back(to_piece(tables_->tensors[row->tensors[slice.member]], slice));
    }
    const auto& [name, dtype, delivery, with_previous] = row->label;
    buffers.push_back({name, dtype, shard->shape, std::move(pieces), shard->padding, delivery, with_previous});
  }
  return buffers;
}

Slice to_slice(int member, const Piece& piece) {
  const auto& [tensor, box, offset, strides, interleave, addend] = piece;
  return {member, box, offset, strides, interleave, addend};
}

Piece to_piece(Tensor tensor, Slice slice) {
  return {std::move(tensor),        std::move(slice.box), slice.offset,
          std::move(slice.strides), slice.interleave,     slice.addend};
}

void check_within_buffer(const Slice& slice, std::int64_t elements) {
  std::int64_t room = slice.offset < 0 ? -1 : elements - 1 - slice.offset;
  if (slice.strides.size() != slice.box.size()) room = -1;
  for (std::size_t axis = 0; room >= 0 && axis < slice.box.size(); ++axis) {
    const std::int64_t steps = slice.box[axis].size() - 1;
    const std::int64_t stride = slice.strides[axis];
    if (steps > 0) room = stride < 0 || stride > room / steps ? -1 : room - steps * stride;
  }
  if (room < 0) {
    fail("the piece {} at offset {} with strides {} is not within its buffer of {} elements", to_string(slice.box),
         slice.offset, to_string(slice.strides), elements);
  }
}

void append_runs(const Slice& slice, std::vector<Interval>& runs) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < slice.box.size(); ++axis)
    axes.emplace_back(slice.strides[axis], slice.box[axis].size());
  std::ranges::sort(axes);

  std::vector<Interval> found{{slice.offset, slice.offset + 1}};
  for (const auto& [stride, count] : axes) {
    const std::size_t inner = found.size();
    if (inner == 1 && stride == found.front().size()) {
      found.front().end += (count - 1) * stride;
      continue;
    }
    for (std::int64_t step = 1; step < count; ++step) {
      for (std::size_t run = 0; run < inner; ++run) {
        found.push_back({found[run].begin + step * stride, found[run].end + step * stride});
      }
    }
  }
  runs.insert(runs.end(), found.begin(), found.end());
}

const LayoutTables& tables_of(const Layout& layout) { return *layout.tables_; }

std::vector<LocalBuffer> local_buffers(const Layout& layout, int rank) {
  const LayoutTables& tables = tables_of(layout);
  if (rank < 0 || rank >= tables.ranks) fail("there is no rank {} in a layout of {}", rank, tables.ranks);
  std::vector<const Shard*> shard_of_sharding;
  for (const Sharding& sharding : tables.shardings) {
    const auto shard = std::ranges::find_if(
        sharding.shards, [&](const Shard& candidate) { return std::ranges::binary_search(candidate.ranks, rank); });
    shard_of_sharding.push_back(shard == sharding.shards.end() ? nullptr : &*shard);
  }
  std::vector<LocalBuffer> held;
  for (int index = 0; index < std::ssize(tables.buffers); ++index) {
    const BufferRow& row = tables.buffers[index];
    if (const Shard* shard = shard_of_sharding[row.sharding]) held.push_back({index, &row, shard});
  }
  return held;
}

std::optional<TensorElement> element_at(const LocalBuffer& local_buffer, std::int64_t offset) {
  for (const Slice& slice : local_buffer.shard->slices) {
    std::vector<std::size_t> axes(slice.box.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::sort(axes, std::greater(), [&](std::size_t axis) { return slice.strides[axis]; });
    std::int64_t rest = offset / size_of(local_buffer.row->label.dtype) - slice.offset;
    Box element(axes.size());
    for (const std::size_t axis : axes) {
      const std::int64_t stride = slice.strides[axis];
      const std::int64_t steps = stride > 0 && rest > 0 ? std::min(rest / stride, slice.box[axis].size() - 1) : 0;
      element[axis] = {slice.box[axis].begin + steps, slice.box[axis].begin + steps + 1};
      rest -= steps * stride;
    }
    if (rest != 0) continue;
    TensorElement found{local_buffer.row->tensors[slice.member], {}};
    for (const Interval& axis : bounds_of(element, slice.interleave)) found.index.push_back(axis.begin);
    return found;
  }
  return std::nullopt;
}

std::vector<std::int64_t> bytes_by_rank(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  std::vector<std::int64_t> bytes_per_element(tables.shardings.size());
  for (const BufferRow& row : tables.buffers) bytes_per_element[row.sharding] += size_of(row.label.dtype);
  std::vector<std::int64_t> bytes(tables.ranks);
  for (std::size_t sharding = 0; sharding < tables.shardings.size(); ++sharding) {
    for (const Shard& shard : tables.shardings[sharding].shards) {
      for (const int rank : shard.ranks) bytes[rank] += element_count(shard.shape) * bytes_per_element[sharding];
    }
  }
  return bytes;
}

std::int64_t total_bytes(const Layout& layout) {
  const std::vector<std::int64_t> bytes = bytes_by_rank(layout);
  return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0});
}

std::vector<DType> stored_types(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  std::vector<DType> types(tables.tensors.size());
  std::vector<bool> seen(types.size());
  for (const BufferRow& row : tables.buffers) {
    for (const int tensor : row.tensors) {
      const DType dtype = row.label.dtype;
      if (!seen[tensor]) types[tensor] = dtype;
      if (types[tensor] != dtype && can_deliver(types[tensor], dtype)) types[tensor] = DType::f32;
      seen[tensor] = true;
    }
  }
  return types;
}

std::optional<DType> prevailing_type(const Layout& layout) {
  const std::vector<DType> types = stored_types(layout);
  std::map<DType, std::int64_t> elements;
  for (std::size_t index = 0; index < types.size(); ++index) {
    if (is_castable(types[index])) elements[types[index]] += element_count(layout.tensors()[index].shape);
  }
  // Beside 8-bit weights, fp32 tensors are mostly their scales.
  const bool quantized =
      std::ranges::any_of(types, [](DType type) { return type == DType::f8_e4m3 || type == DType::i8; });
  if (quantized && elements.size() > 1) elements.erase(DType::f32);
  if (elements.empty()) return std::nullopt;
  return std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
}

}  // namespace reshard
