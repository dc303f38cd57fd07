#include "transforms/local_rank.h"

#include "interface/fail.h"
#include "interface/geometry.h"
#include "resharder/cpu/kernels.h"
#include "resharder/cpu/reading.h"
#include "resharder/memory_checks.h"
#include "resharder/on_behalf_of.h"

namespace reshard::transforms {
namespace {

/// With its source left for the caller to fill in.
Copy copy_into(const Tile& to) {
  return {{},
          {0, to.stride, size_of(to.dtype), 0, to.dtype},
          static_cast<std::int32_t>(to.rect.rows.size()),
          static_cast<std::int32_t>(to.rect.columns.size())};
}

/// Makes the elements `range` of a part: a row's tail, whole rows, and a row's head.
void make_range(const MadeBuffer::Part& part, DType dtype, Interval range, std::byte* to) {
  const std::int64_t width = part.rect.columns.size();
  while (range.size() > 0) {
    const std::int64_t row = part.rect.rows.begin + range.begin / width;
    const std::int64_t column = part.rect.columns.begin + range.begin % width;
    const Interval columns{column, std::min(part.rect.columns.end, column + range.size())};
    const Rect rect{{row, row + (columns.size() == width ? range.size() / width : 1)}, columns};
    part.make(Tile::packed(rect, dtype, to));
    range.begin += rect.elements();
    to += rect.elements() * size_of(dtype);
  }
}

}  // namespace

LocalRank::LocalRank(ShardSource& origin, const Layout& layout)
    : origin_(origin),
      readable_(dynamic_cast<const ReadableSource*>(&origin)),
      promised_(origin.layout()),
      rank_(origin.rank()),
      name_(fmt::format("source rank {}", rank_)),
      own_(holdings(promised_, rank_)),
      layout_(layout),
      memory_(own_.size()) {
  for (const Holding& holding : own_) sizes_.push_back(holding.bytes());
}

std::size_t LocalRank::add(MadeBuffer buffer) {
  made_.push_back(std::move(buffer));
  memory_.emplace_back();
  return memory_.size() - 1;
}

void LocalRank::hold(Version version, const Device& device) {
  on_behalf_of(name_, [&] {
    const std::span<const ConstMemory> memory = origin_.acquire(version);
    is_held_ = true;
    check_unchanged(origin_, promised_, rank_);
    if (readable_ == nullptr || !memory.empty()) check_count(memory.size(), own_.size());
    for (std::size_t index = 0; index < own_.size(); ++index) {
      memory_[index] = lent_by(readable_, memory, own_, index, sizes_[index]);
      if (memory_[index].empty() || !device.is_on_gpu(memory_[index].data())) continue;
      fail("{} is in GPU memory, but quantising, dequantising and merging LoRA need the trainer's weights on the host",
           own_[index].row->label.name);
    }
  });
}

void LocalRank::release() noexcept {
  if (std::exchange(is_held_, false)) origin_.release();
}

void LocalRank::read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const {
  if (buffer < own_.size()) return readable_->read(buffer, offset, into);
  const MadeBuffer& made = made_[buffer - own_.size()];
  const std::int64_t size = size_of(made.dtype);
  Interval wanted{offset / size, (offset + std::ssize(into)) / size};
  for (const MadeBuffer::Part& part : made.parts) {
    const Interval range = intersect(wanted, {0, part.rect.elements()});
    if (range.size() > 0) make_range(part, made.dtype, range, &into[(range.begin - wanted.begin) * size]);
    wanted = {wanted.begin - part.rect.elements(), wanted.end - part.rect.elements()};
  }
}

bool LocalRank::read_rows(std::size_t buffer, const Copy& copy, std::byte* to) const {
  if (buffer < own_.size()) return readable_->read_rows(buffer, copy, to);
  const MadeBuffer& made = made_[buffer - own_.size()];
  const std::int64_t size = size_of(made.dtype);
  std::int64_t first = copy.from.offset / size;
  auto part = made.parts.begin();
  for (; first >= part->rect.elements(); ++part) first -= part->rect.elements();

  const std::int64_t width = part->rect.columns.size();
  const std::int64_t row = part->rect.rows.begin + first / width;
  const std::int64_t column = part->rect.columns.begin + first % width;
  const Rect rect{{row, row + copy.rows}, {column, column + copy.columns}};
  if (copy.from.row_stride != width * size || rect.rows.end > part->rect.rows.end ||
      rect.columns.end > part->rect.columns.end) {
    return false;
  }
  part->make({rect, made.dtype, to, copy.to.row_stride});
  return true;
}

std::int64_t Patch::byte_of(const Rect& rect) const {
  const std::int64_t down = (rect.rows.begin - rect_.rows.begin) * strides_[0];
  return (offset_ + down + (rect.columns.begin - rect_.columns.begin) * strides_[1]) * size_of(dtype_);
}

void Patch::copy_to(const Tile& to) const {
  Copy copy = copy_into(to);
  copy.from = {byte_of(to.rect), strides_[0] * size_of(dtype_), strides_[1] * size_of(dtype_), 0, dtype_};
  if (const std::byte* address = rank_->address_of(buffer_)) {
    return run_copy(copy, address + copy.from.offset, to.first, Stores::cached);
  }
  std::array<std::byte, kTileElements * sizeof(float)> scratch;  // NOLINT(*-member-init)
  read_copy(copy, {nullptr, rank_, buffer_}, to.first, scratch);
}

Maker by_way_of_fp32(Maker make) {
  return [make = std::move(make)](const Tile& to) {
    std::array<float, kTileElements> scratch;  // NOLINT(*-member-init)
    for_each_tile(to.rect, [&](const Rect& rect) {
      const Tile wide = Tile::packed(rect, DType::f32, scratch.data());
      make(wide);
      const Tile part = to.part(rect);
      Copy copy = copy_into(part);
      copy.from = {0, wide.stride, size_of(wide.dtype), 0, wide.dtype};
      run_copy(copy, wide.first, part.first, Stores::cached);
    });
  };
}

}  // namespace reshard::transforms
