#include "resharder/plan/copy_table.h"

#include <algorithm>
#include <array>
#include <limits>

#include "interface/layout/geometry.h"

namespace reshard {
namespace {

/// A loop of a copy, with its strides: in bytes, and for the place in elements.
struct Axis {
  std::int64_t count;
  std::int64_t from;
  std::int64_t to;
  std::int64_t place;
};

constexpr std::int32_t kMaxCount = std::numeric_limits<std::int32_t>::max();

bool alike(const Copy::End& a, const Copy::End& b) {
  return a.buffer == b.buffer && a.dtype == b.dtype && a.column_stride == b.column_stride;
}

/// Makes the one row of `next` part of `last`, if it picks up where that ends, or is a further row of it.
bool join(Copy& last, const Copy& next) {
  if (next.rows != 1 || !alike(last.from, next.from) || !alike(last.to, next.to)) return false;
  if (last.place.column_stride != next.place.column_stride) return false;
  const std::int64_t place_step = next.place.position - last.place.position;
  const std::int32_t partial_step = next.place.partial - last.place.partial;
  const std::int64_t from_step = next.from.offset - last.from.offset;
  const std::int64_t to_step = next.to.offset - last.to.offset;
  if (last.rows == 1 && from_step == last.columns * last.from.column_stride &&
      to_step == last.columns * last.to.column_stride && place_step == last.columns * last.place.column_stride &&
      partial_step == 0 && next.columns <= kMaxCount - last.columns) {
    last.columns += next.columns;
    return true;
  }

  // Stacked experts come so: piece after piece of one size, at even steps.
  if (next.columns != last.columns || last.rows == kMaxCount || from_step <= 0 || to_step <= 0) return false;
  if (last.rows == 1) {
    last.from.row_stride = from_step;
    last.to.row_stride = to_step;
    last.place.row_stride = place_step;
    last.place.partial_stride = partial_step;
  }
  if (from_step != last.rows * last.from.row_stride || to_step != last.rows * last.to.row_stride) return false;
  if (place_step != last.rows * last.place.row_stride ||
      partial_step != std::int64_t{last.rows} * last.place.partial_stride)
    return false;
  ++last.rows;
  return true;
}

void append(std::vector<Copy>& table, const Copy& copy) {
  if (table.empty() || !join(table.back(), copy)) table.push_back(copy);
}

/// Repeats `copy` along `outer`, whose last axis is the outermost.
void append_repeated(std::vector<Copy>& table, Copy copy, std::span<const Axis> outer) {
  if (outer.empty()) return append(table, copy);
  for (std::int64_t step = 0; step < outer.back().count; ++step) {
    append_repeated(table, copy, outer.first(outer.size() - 1));
    copy.from.offset += outer.back().from;
    copy.to.offset += outer.back().to;
    copy.place.position += outer.back().place;
  }
}

void append_box(std::vector<Copy>& table, const Box& box, const Box& part, const MemoryView& from, const MemoryView& to,
                const DigestSlot& entry) {
  const std::int64_t from_size = size_of(from.dtype);
  const std::int64_t to_size = size_of(to.dtype);
  Copy copy{{from.offset, 0, 0, from.buffer, from.dtype}, {to.offset, 0, 0, to.buffer, to.dtype}};
  const bool is_digested = entry.partial != Copy::Place::kNoPartial;
  copy.place.partial = entry.partial;

  std::array<Axis, kMaxAxes + 2> axes;
  std::size_t count = 0;
  for (std::size_t index = 0; index < box.size(); ++index) {
    const std::int64_t place_stride = is_digested ? entry.strides[index] : 0;
    copy.place.position += part[index].begin * place_stride;
    if (box[index].size() == 1) continue;
    const Axis axis{part[index].size(), from.strides[index] * from_size, to.strides[index] * to_size, place_stride};
    copy.from.offset += (part[index].begin - box[index].begin) * axis.from;
    copy.to.offset += (part[index].begin - box[index].begin) * axis.to;
    if (axis.count > 1) axes[count++] = axis;
  }

  // Walk in the order of the target's memory, innermost axis first, and join axes with no gap between them.
  std::sort(axes.begin(), axes.begin() + count, [](const Axis& a, const Axis& b) { return a.to < b.to; });
  std::size_t kept = 0;
  for (const Axis& axis : std::span(axes).first(count)) {
    Axis* inner = kept == 0 ? nullptr : &axes[kept - 1];
    if (inner != nullptr && axis.from == inner->from * inner->count && axis.to == inner->to * inner->count &&
        axis.place == inner->place * inner->count) {
      inner->count *= axis.count;
    } else {
      axes[kept++] = axis;
    }
  }
  while (kept < 2) axes[kept++] = {1, from_size, to_size, is_digested ? 1 : 0};

  copy.columns = static_cast<std::int32_t>(axes[0].count);
  copy.from.column_stride = axes[0].from;
  copy.to.column_stride = axes[0].to;
  copy.place.column_stride = axes[0].place;
  copy.rows = static_cast<std::int32_t>(axes[1].count);
  copy.from.row_stride = axes[1].from;
  copy.to.row_stride = axes[1].to;
  copy.place.row_stride = axes[1].place;
  append_repeated(table, copy, std::span(axes).subspan(2, kept - 2));
}

}  // namespace

void append_copies(std::vector<Copy>& table, const Box& box, Interval range, const MemoryView& from,
                   const MemoryView& to, const DigestSlot& entry) {
  if (range.size() == element_count(box)) return append_box(table, box, box, from, to, entry);
  for (const Box& part : flat_range(box, range)) append_box(table, box, part, from, to, entry);
}

}  // namespace reshard
