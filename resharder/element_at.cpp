#include "resharder/element_at.h"

#include <algorithm>
#include <numeric>

namespace reshard {

std::optional<TensorElement> element_at(const Holding& holding, std::int64_t offset) {
  for (const Part& part : holding.share->parts) {
    std::vector<std::size_t> axes(part.box.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::sort(axes, std::greater(), [&](std::size_t axis) { return part.strides[axis]; });
    std::int64_t rest = offset / size_of(holding.row->label.dtype) - part.offset;
    Shape index(axes.size());
    for (const std::size_t axis : axes) {
      const std::int64_t stride = part.strides[axis];
      const std::int64_t steps = stride > 0 && rest > 0 ? std::min(rest / stride, part.box[axis].size() - 1) : 0;
      index[axis] = part.box[axis].begin + steps;
      rest -= steps * stride;
    }
    if (rest == 0) return TensorElement{holding.row->tensors[part.member], std::move(index)};
  }
  return std::nullopt;
}

}  // namespace reshard
