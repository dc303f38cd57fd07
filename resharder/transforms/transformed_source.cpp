#include "resharder/transforms/transformed_source.h"

#include "interface/block_fp8.h"
#include "interface/memory_checks.h"
#include "interface/support/fail.h"
#include "interface/support/with_context.h"

namespace reshard::transforms {
namespace {

/// The one of `views` that makes an `element` of their buffer, and the element's number in it.
std::pair<const FormulaView&, std::int64_t> find_element(std::span<const FormulaView> views, std::int64_t element) {
  auto view = views.begin();
  for (; element >= view->rect().elements(); ++view) element -= view->rect().elements();
  return {*view, element};
}

}  // namespace

TransformedSource::TransformedSource(ShardSource& origin, const Layout& layout, Workspace& workspace)
    : origin_(origin),
      readable_(dynamic_cast<const ReadableSource*>(&origin)),
      connected_layout_(origin.layout()),
      rank_(origin.rank()),
      name_(fmt::format("source rank {}", rank_)),
      own_(local_buffers(connected_layout_, rank_)),
      held_(own_.size()),
      has_views_(own_.size()),
      layout_(layout),
      workspace_(workspace),
      memory_(own_.size()) {
  for (const LocalBuffer& local_buffer : own_) sizes_.push_back(local_buffer.bytes());
}

void TransformedSource::add(std::string tensor, DType dtype, std::vector<FormulaView> views) {
  const std::int64_t placed = workspace_.reserve_for_gpu<PlacedFormula>(std::ssize(views));
  made_.push_back({std::move(tensor), dtype, std::move(views), placed});
  memory_.emplace_back();
}

void TransformedSource::add(Interval kept) {
  made_.push_back({.kept = kept});
  memory_.emplace_back();
}

FormulaView TransformedSource::view_of(std::size_t buffer, DType dtype, const Slice& part) {
  if (buffer >= own_.size()) return find_element(made(buffer).views, part.offset).first;
  has_views_[buffer] = true;
  const std::int64_t size = size_of(dtype);
  const Copy::End held{part.offset * size, part.strides[0] * size, part.strides[1] * size, 0, dtype};
  return {{Rect::of(part.box), Rect::of(fp8::blocks_of(part.box)), held}, held_[buffer], workspace_};
}

void TransformedSource::hold(Version version) {
  with_context(name_, [&] {
    const std::span<const ConstMemory> lent = origin_.acquire(version);
    is_held_ = true;
    check_unchanged(origin_, connected_layout_, rank_);
    if (readable_ == nullptr || !lent.empty()) check_count(lent.size(), own_.size());
    const TransformDevice* gpu_device = workspace_.gpu_device();
    for (std::size_t index = 0; index < own_.size(); ++index) {
      const ConstMemory memory = memory_[index] = lent_by(readable_, lent, own_, index, sizes_[index]);
      const bool may_be_on_gpu = gpu_device != nullptr && has_views_[index] && !memory.empty();
      // No view writes what is held.
      held_[index] = {{const_cast<std::byte*>(memory.data()), readable_, index},
                      may_be_on_gpu && gpu_device->holds(memory, own_[index].row->label.name)};
    }
  });
  for (std::size_t buffer = own_.size(); buffer < memory_.size(); ++buffer) {
    if (made(buffer).kept.size() > 0) memory_[buffer] = workspace_.bytes(made(buffer).kept);
    if (!made(buffer).is_on_gpu()) continue;
    auto* placed = workspace_.at<PlacedFormula>(made(buffer).placed);
    for (std::int64_t first = 0; const FormulaView& view : made(buffer).views) {
      *placed++ = view.placed(first);
      first += view.rect().elements();
    }
    workspace_.at<PlacedFormula>(made(buffer).placed)->count = std::ssize(made(buffer).views);
  }
}

bool TransformedSource::uses_gpu() const { return std::ranges::any_of(held_, &BufferLocation::is_on_gpu); }

void TransformedSource::release() noexcept {
  if (std::exchange(is_held_, false)) origin_.release();
}

void TransformedSource::Made::make_range(const FormulaView& view, Interval range, std::byte* to,
                                         OutputWriter& writer) const {
  const Rect& all = view.rect();
  const std::int64_t width = all.columns.size();
  while (range.size() > 0) {
    const std::int64_t row = all.rows.begin + range.begin / width;
    const std::int64_t column = all.columns.begin + range.begin % width;
    const Interval columns{column, std::min(all.columns.end, column + range.size())};
    const Rect rect{{row, row + (columns.size() == width ? range.size() / width : 1)}, columns};
    view.make(Tile::packed(rect, dtype, to), writer, tensor);
    range.begin += rect.elements();
    to += rect.elements() * size_of(dtype);
  }
}

void TransformedSource::Made::make(std::int64_t offset, Memory into, OutputWriter& writer) const {
  const std::int64_t size = size_of(dtype);
  Interval wanted{offset / size, (offset + std::ssize(into)) / size};
  for (const FormulaView& view : views) {
    const std::int64_t elements = view.rect().elements();
    const Interval range = intersect(wanted, {0, elements});
    if (range.size() > 0) make_range(view, range, &into[(range.begin - wanted.begin) * size], writer);
    wanted = {wanted.begin - elements, wanted.end - elements};
  }
}

void TransformedSource::read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const {
  if (buffer < own_.size()) return readable_->read(buffer, offset, into);
  const Copy undigested;
  DigestAccumulator none;
  OutputWriter plain{Stores::cached, {undigested, none}};
  made(buffer).make(offset, into, plain);
}

bool TransformedSource::run(std::size_t buffer, const Copy& copy, std::byte* to, bool bypass_cache,
                            std::span<PartialDigest> partials) const {
  if (buffer < own_.size()) return readable_->run(buffer, copy, to, bypass_cache, partials);
  const DType dtype = made(buffer).dtype;
  const std::int64_t size = size_of(dtype);
  DigestAccumulator accumulator(partials);
  OutputWriter writer{bypass_cache ? Stores::streaming : Stores::cached, {copy, accumulator}};
  if (copy.rows == 1) {
    made(buffer).make(copy.from.offset, Memory(to, copy.columns * size), writer);
    return true;
  }

  const auto [view, first] = find_element(made(buffer).views, copy.from.offset / size);

  const Rect& all = view.rect();
  const std::int64_t width = all.columns.size();
  const std::int64_t row = all.rows.begin + first / width;
  const std::int64_t column = all.columns.begin + first % width;
  const Rect rect{{row, row + copy.rows}, {column, column + copy.columns}};
  if (copy.from.row_stride != width * size || rect.rows.end > all.rows.end || rect.columns.end > all.columns.end) {
    return false;
  }
  view.make({rect, dtype, to, copy.to.row_stride}, writer, made(buffer).tensor);
  return true;
}

const PlacedFormula* TransformedSource::formulas_on_gpu(std::size_t buffer) const {
  if (buffer < own_.size() || !made(buffer).is_on_gpu()) return nullptr;
  return workspace_.on_gpu<PlacedFormula>(made(buffer).placed);
}

}  // namespace reshard::transforms
