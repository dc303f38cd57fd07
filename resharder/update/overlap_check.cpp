#include "resharder/update/overlap_check.h"

#include <algorithm>
#include <optional>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {

void OverlapCheck::add(std::string_view owner, const Layout& layout, const LocalBuffer& local_buffer, bool is_written) {
  order_.push_back(spans_.size());
  spans_.push_back({nullptr, local_buffer.bytes()});
  known_.push_back({owner, &tables_of(layout), local_buffer, is_written});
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
       one.local_buffer.row->label.name, one.owner, other.local_buffer.row->label.name, other.owner,
       one.is_written && other.is_written ? ", or tie them in the trainer too" : "");
}

bool OverlapCheck::includes(std::size_t outer, std::size_t inner) const {
  const LocalBuffer& large = known_[outer].local_buffer;
  const LocalBuffer& small = known_[inner].local_buffer;
  const DType dtype = small.row->label.dtype;
  const std::int64_t shift = spans_[inner].begin - spans_[outer].begin;
  if (dtype != large.row->label.dtype) return false;
  if (!small.shard->padding.empty() && (shift != 0 || small.shard->padding != large.shard->padding)) return false;

  const auto name_of = [&](std::size_t number, const Slice& slice) -> const std::string& {
    return known_[number].tables->tensors[known_[number].local_buffer.row->tensors[slice.member]].name;
  };
  const auto lies_in = [&](const Slice& slice, const Slice& whole) {
    if (name_of(inner, slice) != name_of(outer, whole) || !contains(whole.box, slice.box)) return false;
    for (std::size_t axis = 0; axis < slice.box.size(); ++axis) {
      if (slice.box[axis].size() > 1 && slice.strides[axis] != whole.strides[axis]) return false;
    }
    return (whole.offset + offset_within(whole.box, whole.strides, slice.box) - slice.offset) * size_of(dtype) == shift;
  };
  return std::ranges::all_of(small.shard->slices, [&](const Slice& slice) {
    return std::ranges::any_of(large.shard->slices, [&](const Slice& whole) { return lies_in(slice, whole); });
  });
}

}  // namespace reshard
