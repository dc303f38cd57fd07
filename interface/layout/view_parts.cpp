#include "interface/layout/view_parts.h"

#include <algorithm>
#include <numeric>

#include "interface/layout/geometry.h"

namespace reshard {
namespace {

/// How many of `indices` are below `bound`.
std::int64_t count_below(Indices indices, std::int64_t bound) {
  return bound <= indices.first ? 0 : std::min(indices.count, ceil_div(bound - indices.first, indices.step));
}

/// The places within `own` of the indices that `other` has too.
Indices shared_places(Indices own, Indices other) {
  const std::int64_t period = other.step / std::gcd(own.step, other.step);
  const std::int64_t end = count_below(own, other.at(other.count - 1) + 1);
  const std::int64_t begin = count_below(own, other.first);
  for (std::int64_t place = begin; place < std::min(end, begin + period); ++place) {
    if ((own.at(place) - other.first) % other.step != 0) continue;
    const std::int64_t count = ceil_div(end - place, period);
    return {place, count, count > 1 ? period : 1};
  }
  return {};
}

Indices at_places(Indices indices, Indices places) {
  return {indices.at(places.first), places.count, places.count > 1 ? indices.step * places.step : 1};
}

std::size_t count_starts(const std::vector<ViewPart>& parts, std::size_t axis) {
  std::vector<std::int64_t> starts;
  starts.reserve(parts.size());
  for (const ViewPart& part : parts) starts.push_back(part.in_view[axis].first);
  std::ranges::sort(starts);
  return std::unique(starts.begin(), starts.end()) - starts.begin();
}

}  // namespace

bool ViewPart::crop(std::size_t axis, Indices kept) {
  const Indices places = shared_places(in_view[axis], kept);
  if (places.count == 0) return false;
  const Indices shared = at_places(in_view[axis], places);
  in_view[axis] = {(shared.first - kept.first) / kept.step, shared.count, ceil_div(shared.step, kept.step)};
  for (TensorAxis& own : in_tensor) {
    if (own.along == static_cast<int>(axis)) own.indices = at_places(own.indices, places);
  }
  return true;
}

ViewParts::ViewParts(Shape shape, std::vector<ViewPart> parts) : shape_(std::move(shape)), parts_(std::move(parts)) {
  static_cast<void>(element_count(shape_));
  if (parts_.size() < 2) return;
  for (std::size_t axis = 0, most = 0; axis < shape_.size(); ++axis) {
    const std::size_t starts = count_starts(parts_, axis);
    if (starts > most) axis_ = axis;
    most = std::max(most, starts);
  }
  std::ranges::stable_sort(parts_, {}, [&](const ViewPart& part) { return part.in_view[axis_].first; });
  for (const ViewPart& part : parts_) {
    const Indices indices = part.in_view[axis_];
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), indices.at(indices.count - 1)));
  }
}

std::vector<ViewPart> ViewParts::within(const Box& box) const {
  std::vector<ViewPart> found;
  if (element_count(box) == 0) return found;
  const auto skipped = reach_.empty() ? 0 : std::ranges::lower_bound(reach_, box[axis_].begin) - reach_.begin();
  for (auto next = parts_.begin() + skipped; next != parts_.end(); ++next) {
    if (!box.empty() && next->in_view[axis_].first >= box[axis_].end) break;
    const auto is_hit = [](Indices own, Interval cut) {
      return count_below(own, cut.begin) < count_below(own, cut.end);
    };
    if (!std::ranges::equal(next->in_view, box, is_hit)) continue;
    ViewPart& part = found.emplace_back(*next);
    for (std::size_t axis = 0; axis < box.size(); ++axis)
      static_cast<void>(part.crop(axis, {box[axis].begin, box[axis].size()}));
  }
  return found;
}

std::vector<ViewPart> ViewParts::within(std::size_t axis, Interval indices) const {
  Box box = whole(shape_);
  box[axis] = indices;
  return within(box);
}

}  // namespace reshard
