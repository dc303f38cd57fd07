#include "resharder/overlap_check.h"

#include <algorithm>
#include <optional>

#include "interface/fail.h"
#include "interface/geometry.h"

namespace reshard {

void OverlapCheck::add(std::string_view owner, const Layout& layout, const Holding& holding, bool is_written) {
  order_.push_back(spans_.size());
  spans_.push_back({nullptr, holding.bytes()});
  known_.push_back({owner, &tables_of(layout), holding, is_written});
}

void OverlapCheck::run() {
  if (is_checked_) return;
  std::ranges::sort(order_, {}, [&](std::size_t number) { return std::pair(spans_[number].begin, number); });
  // Of the buffers so far, those that reach furthest.
  std::optional<std::size_t> written;
  std::optional<std::size_t> read;
  for (const std::size_t number : order_) {
    if (spans_[number].begin == nullptr || spans_[number].bytes == 0) continue;
    const bool is_written = known_[number].is_written;
    if (written) compare(*written, number);
    if (read && is_written) compare(*read, number);
    std::optional<std::size_t>& furthest = is_written ? written : read;
    if (!furthest || end_of(number) > end_of(*furthest)) furthest = number;
  }
  is_checked_ = true;
}

void OverlapCheck::compare(std::size_t earlier, std::size_t later) const {
  if (end_of(earlier) <= spans_[later].begin) return;
  const Known& one = known_[earlier];
  const Known& other = known_[later];
  if ((other.is_written && includes(earlier, later)) || (one.is_written && includes(later, earlier))) return;
  fail("{} of {} and {} of {} share memory, so writing one would change the other; give each its own{}",
       one.holding.row->label.name, one.owner, other.holding.row->label.name, other.owner,
       one.is_written && other.is_written ? ", or tie them in the trainer too" : "");
}

bool OverlapCheck::includes(std::size_t outer, std::size_t inner) const {
  const Holding& large = known_[outer].holding;
  const Holding& small = known_[inner].holding;
  const DType dtype = small.row->label.dtype;
  const std::int64_t shift = spans_[inner].begin - spans_[outer].begin;
  if (dtype != large.row->label.dtype) return false;
  if (!small.share->padding.empty() && (shift != 0 || small.share->padding != large.share->padding)) return false;

  const auto name_of = [&](std::size_t number, const Part& part) -> const std::string& {
    return known_[number].tables->tensors[known_[number].holding.row->tensors[part.member]].name;
  };
  const auto lies_in = [&](const Part& part, const Part& whole) {
    if (name_of(inner, part) != name_of(outer, whole) || !contains(whole.box, part.box)) return false;
    for (std::size_t axis = 0; axis < part.box.size(); ++axis) {
      if (part.box[axis].size() > 1 && part.strides[axis] != whole.strides[axis]) return false;
    }
    return (whole.offset + offset_within(whole.box, whole.strides, part.box) - part.offset) * size_of(dtype) == shift;
  };
  return std::ranges::all_of(small.share->parts, [&](const Part& part) {
    return std::ranges::any_of(large.share->parts, [&](const Part& whole) { return lies_in(part, whole); });
  });
}

}  // namespace reshard
