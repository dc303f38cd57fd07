#include "interface/layout/element_at.h"

#include <algorithm>
#include <numeric>

namespace reshard {

std::optional<TensorElement> element_at(const LocalBuffer& local_buffer, std::int64_t offset) {
  for (const Slice& slice : local_buffer.shard->slices) {
    std::vector<std::size_t> axes(slice.box.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::sort(axes, std::greater(), [&](std::size_t axis) { return slice.strides[axis]; });
    std::int64_t rest = offset / size_of(local_buffer.row->label.dtype) - slice.offset;
    Shape index(axes.size());
    for (const std::size_t axis : axes) {
      const std::int64_t stride = slice.strides[axis];
      const std::int64_t steps = stride > 0 && rest > 0 ? std::min(rest / stride, slice.box[axis].size() - 1) : 0;
      index[axis] = slice.box[axis].begin + steps;
      rest -= steps * stride;
    }
    if (rest == 0) return TensorElement{local_buffer.row->tensors[slice.member], std::move(index)};
  }
  return std::nullopt;
}

}  // namespace reshard
