#include "interface/layout/dtensor.h"

#include <algorithm>
#include <utility>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::dtensor {
namespace {

using Runs = std::vector<Interval>;

std::int64_t length_of(const Runs& runs) {
  std::int64_t length = 0;
  for (const Interval& run : runs) length += run.size();
  return length;
}

/// Appends the indices at the places `range` of `runs` to `found`.
void append_section(const Runs& runs, Interval range, Runs& found) {
  for (const Interval& run : runs) {
    const Interval part = intersect(run, Interval{run.begin + range.begin, run.begin + range.end});
    range = {range.begin - run.size(), range.end - run.size()};
    if (part.size() == 0) continue;
    if (found.empty() || found.back().end != part.begin) found.push_back(part);
    found.back().end = part.end;
  }
}

/// FSDP2 comes first in the mesh, and its factor is the number of parts that the others cut the same axis into.
bool cuts_last(const std::vector<Placement>& placements) {
  std::int64_t parts = 1;
  for (std::size_t later = 1; later < placements.size(); ++later) {
    if (placements[later].axis == placements.front().axis) parts *= placements[later].parts;
  }
  return parts > 1 && parts == placements.front().split_factor;
}

}  // namespace

LocalShard::LocalShard(const Shape& shape, std::vector<Placement> placements, bool under_fsdp2) {
  for (const std::int64_t size : shape) runs_.push_back({{0, size}});
  if (under_fsdp2 && cuts_last(placements)) {
    placements.front().split_factor = 1;
    std::rotate(placements.begin(), placements.begin() + 1, placements.end());
  }
  for (const auto& [axis, parts, index, blocks] : placements) {
    const Runs before = std::exchange(runs_.at(axis), {});
    const Interval all{0, length_of(before)};
    for (std::int64_t block = 0; block < blocks; ++block) {
      append_section(before, chunk(chunk(all, blocks, block), parts, index), runs_[axis]);
    }
  }
}

Shape LocalShard::shape() const {
  Shape shape(runs_.size());
  std::ranges::transform(runs_, shape.begin(), length_of);
  return shape;
}

Box LocalShard::box() const {
  Box box;
  for (const Runs& runs : runs_) {
    if (runs.size() > 1) fail("a _StridedShard leaves this rank {} stripes of axis {}", runs.size(), box.size());
    box.push_back(runs.empty() ? Interval() : runs.front());
  }
  return box;
}

std::vector<Slice> LocalShard::slices(Interval range, std::int64_t offset, const Strides& strides) const {
  std::vector<Slice> all;
  for (const Box& local : flat_range(whole(shape()), range)) {
    // There is a slice for each choice of one run from every axis.
    std::vector<Slice> slices{{0, {}, offset, strides}};
    for (std::size_t axis = 0; axis < local.size(); ++axis) {
      Runs runs;
      append_section(runs_[axis], local[axis], runs);
      for (Slice& outer : std::exchange(slices, {})) {
        for (const Interval& run : runs) {
          slices.emplace_back(outer).box.push_back(run);
          outer.offset += run.size() * strides.at(axis);
        }
      }
    }
    all.insert(all.end(), slices.begin(), slices.end());
    offset += element_count(local);
  }
  return all;
}

}  // namespace reshard::dtensor
