#include "transforms/local_rank.h"

#include "interface/block_fp8.h"
#include "interface/fail.h"
#include "resharder/memory_checks.h"
#include "resharder/on_behalf_of.h"

namespace reshard::transforms {
namespace {

/// The one of `patches` that makes an `element` of their buffer, and the element's number in it.
std::pair<const Patch&, std::int64_t> find_element(std::span<const Patch> patches, std::int64_t element) {
  auto patch = patches.begin();
  for (; element >= patch->rect().elements(); ++patch) element -= patch->rect().elements();
  return {*patch, element};
}

}  // namespace

LocalRank::LocalRank(ShardSource& origin, const Layout& layout, Workspace& workspace)
    : origin_(origin),
      readable_(dynamic_cast<const ReadableSource*>(&origin)),
      promised_(origin.layout()),
      rank_(origin.rank()),
      name_(fmt::format("source rank {}", rank_)),
      own_(holdings(promised_, rank_)),
      held_(own_.size()),
      has_patches_(own_.size()),
      layout_(layout),
      workspace_(workspace),
      memory_(own_.size()) {
  for (const Holding& holding : own_) sizes_.push_back(holding.bytes());
}

void LocalRank::add(std::string tensor, DType dtype, std::vector<Patch> patches) {
  const std::int64_t placed = workspace_.reserve_for_gpu<PlacedFormula>(std::ssize(patches));
  made_.push_back({std::move(tensor), dtype, std::move(patches), placed});
  memory_.emplace_back();
}

void LocalRank::add(Interval kept) {
  made_.push_back({.kept = kept});
  memory_.emplace_back();
}

Patch LocalRank::patch_of(std::size_t buffer, DType dtype, const Part& part) {
  if (buffer >= own_.size()) return find_element(made(buffer).patches, part.offset).first;
  has_patches_[buffer] = true;
  const std::int64_t size = size_of(dtype);
  const Copy::End held{part.offset * size, part.strides[0] * size, part.strides[1] * size, 0, dtype};
  return {{Rect::of(part.box), Rect::of(fp8::blocks_of(part.box)), held}, held_[buffer], workspace_};
}

void LocalRank::hold(Version version) {
  on_behalf_of(name_, [&] {
    const std::span<const ConstMemory> lent = origin_.acquire(version);
    is_held_ = true;
    check_unchanged(origin_, promised_, rank_);
    if (readable_ == nullptr || !lent.empty()) check_count(lent.size(), own_.size());
    const Workshop* workshop = workspace_.workshop();
    for (std::size_t index = 0; index < own_.size(); ++index) {
      const ConstMemory memory = memory_[index] = lent_by(readable_, lent, own_, index, sizes_[index]);
      const bool may_be_on_gpu = workshop != nullptr && has_patches_[index] && !memory.empty();
      // No patch writes what is held.
      held_[index] = {{const_cast<std::byte*>(memory.data()), readable_, index},
                      may_be_on_gpu && workshop->holds(memory, own_[index].row->label.name)};
    }
  });
  for (std::size_t buffer = own_.size(); buffer < memory_.size(); ++buffer) {
    if (made(buffer).kept.size() > 0) memory_[buffer] = workspace_.bytes(made(buffer).kept);
    if (!made(buffer).is_on_gpu()) continue;
    auto* placed = workspace_.at<PlacedFormula>(made(buffer).placed);
    for (std::int64_t first = 0; const Patch& patch : made(buffer).patches) {
      *placed++ = patch.placed(first);
      first += patch.rect().elements();
    }
    workspace_.at<PlacedFormula>(made(buffer).placed)->count = std::ssize(made(buffer).patches);
  }
}

bool LocalRank::uses_gpu() const { return std::ranges::any_of(held_, &Held::is_on_gpu); }

void LocalRank::release() noexcept {
  if (std::exchange(is_held_, false)) origin_.release();
}

void LocalRank::Made::make_range(const Patch& patch, Interval range, std::byte* to, Outlet& outlet) const {
  const Rect& all = patch.rect();
  const std::int64_t width = all.columns.size();
  while (range.size() > 0) {
    const std::int64_t row = all.rows.begin + range.begin / width;
    const std::int64_t column = all.columns.begin + range.begin % width;
    const Interval columns{column, std::min(all.columns.end, column + range.size())};
    const Rect rect{{row, row + (columns.size() == width ? range.size() / width : 1)}, columns};
    patch.make(Tile::packed(rect, dtype, to), outlet, tensor);
    range.begin += rect.elements();
    to += rect.elements() * size_of(dtype);
  }
}

void LocalRank::Made::make(std::int64_t offset, Memory into, Outlet& outlet) const {
  const std::int64_t size = size_of(dtype);
  Interval wanted{offset / size, (offset + std::ssize(into)) / size};
  for (const Patch& patch : patches) {
    const std::int64_t elements = patch.rect().elements();
    const Interval range = intersect(wanted, {0, elements});
    if (range.size() > 0) make_range(patch, range, &into[(range.begin - wanted.begin) * size], outlet);
    wanted = {wanted.begin - elements, wanted.end - elements};
  }
}

void LocalRank::read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const {
  if (buffer < own_.size()) return readable_->read(buffer, offset, into);
  const Copy untallied;
  TallySheet none;
  Outlet plain{Stores::cached, {untallied, none}};
  made(buffer).make(offset, into, plain);
}

bool LocalRank::run(std::size_t buffer, const Copy& copy, std::byte* to, bool bypass_cache,
                    std::span<Tally> tallies) const {
  if (buffer < own_.size()) return readable_->run(buffer, copy, to, bypass_cache, tallies);
  const DType dtype = made(buffer).dtype;
  const std::int64_t size = size_of(dtype);
  TallySheet sheet(tallies);
  Outlet outlet{bypass_cache ? Stores::streaming : Stores::cached, {copy, sheet}};
  if (copy.rows == 1) {
    made(buffer).make(copy.from.offset, Memory(to, copy.columns * size), outlet);
    return true;
  }

  const auto [patch, first] = find_element(made(buffer).patches, copy.from.offset / size);

  const Rect& all = patch.rect();
  const std::int64_t width = all.columns.size();
  const std::int64_t row = all.rows.begin + first / width;
  const std::int64_t column = all.columns.begin + first % width;
  const Rect rect{{row, row + copy.rows}, {column, column + copy.columns}};
  if (copy.from.row_stride != width * size || rect.rows.end > all.rows.end || rect.columns.end > all.columns.end) {
    return false;
  }
  patch.make({rect, dtype, to, copy.to.row_stride}, outlet, made(buffer).tensor);
  return true;
}

const PlacedFormula* LocalRank::formulas_on_gpu(std::size_t buffer) const {
  if (buffer < own_.size() || !made(buffer).is_on_gpu()) return nullptr;
  return workspace_.on_gpu<PlacedFormula>(made(buffer).placed);
}

}  // namespace reshard::transforms
