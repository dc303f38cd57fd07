#include "resharder/transforms/pass.h"

#include <numeric>
#include <set>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::transforms {
namespace {

/// `sharding` with only the members that are `kept`.
Sharding keep_members(const Sharding& sharding, const std::vector<bool>& kept) {
  Sharding left;
  std::vector<int> numbers;
  for (std::size_t member = 0; member < kept.size(); ++member) {
    numbers.push_back(static_cast<int>(left.members.size()));
    if (kept[member]) left.members.push_back(sharding.members[member]);
  }
  left.shards = sharding.shards;
  for (Shard& shard : left.shards) {
    std::erase_if(shard.slices, [&](const Slice& slice) { return !kept[slice.member]; });
    for (Slice& slice : shard.slices) slice.member = numbers[slice.member];
  }
  return left;
}

/// Adds `box` at the end of a shard that is flat.
void append_box(Shard& shard, Box box) {
  const std::int64_t offset = std::exchange(shard.shape[0], shard.shape[0] + element_count(box));
  shard.slices.push_back({0, std::move(box), offset});
}

}  // namespace

TensorsByName::TensorsByName(Layout layout) : layout_(std::move(layout)) {
  for (const DType dtype : stored_types(layout_)) {
    const int number = static_cast<int>(entries_.size());
    entries_.push_back({number, &layout_.tensors()[number], dtype});
    numbers_.emplace(layout_.tensors()[number].name, number);
  }
}

const TensorsByName::Entry* TensorsByName::find(const std::string& name) const {
  const auto found = numbers_.find(name);
  return found == numbers_.end() ? nullptr : &entries_[found->second];
}

Pass::Pass(Pipeline& pipeline)
    : pipeline_(pipeline),
      tensor_index_(pipeline.layout_),
      tensors_(pipeline.layout_),
      uses_(tensors_.entries().size()),
      locals_(pipeline.layout_.ranks()),
      dropped_(uses_.size()),
      next_(pipeline.layout_.ranks()),
      wanted_(pipeline.processes_),
      first_byte_(pipeline.workspace_.size()) {
  if (pipeline.only_) only_.emplace(pipeline.only_->begin(), pipeline.only_->end());
  const std::vector<BufferRow>& rows = tensor_index_.tables().buffers;
  for (int row = 0; row < std::ssize(rows); ++row) {
    for (int member = 0; member < std::ssize(rows[row].tensors); ++member) {
      uses_[rows[row].tensors[member]].push_back({row, member});
    }
  }
  for (TransformedSource& rank : pipeline.ranks_) {
    Local& local = locals_[rank.rank()] = {&rank, {}};
    for (const LocalBuffer& local_buffer : local_buffers(pipeline.layout_, rank.rank())) {
      local.buffer_of_row.emplace(local_buffer.index, local.buffer_of_row.size());
    }
  }
}

Pass::FetchSharding Pass::sharding_for_fetching(const Entry& matrix, const Shape& shape, const BoxMap& boxes) {
  std::vector<std::set<Box>> needs(pipeline_.processes_);
  for (const TensorIndex::Region& region : tensor_index_.regions_of(matrix.number)) {
    const Box box = boxes.apply(region.box);
    for (const TensorIndex::Replica& replica : region.replicas)
      needs[pipeline_.process_of_rank_[replica.rank]].insert(box);
  }
  Sharding sharding{{shape}, {}};
  for (int process = 0; process < pipeline_.processes_; ++process) {
    Shard& shard = sharding.shards.emplace_back(Shard{{process}, {0}, {}});
    for (const Box& box : needs[process]) append_box(shard, box);
  }
  FetchSharding made;
  made.elements = sharding.shards[pipeline_.process_].shape[0];
  for (const Slice& slice : sharding.shards[pipeline_.process_].slices) made.offsets.emplace(slice.box, slice.offset);
  made.number = wanted_.add_sharding(std::move(sharding));
  return made;
}

Pass::Fetched Pass::fetch(const Entry& matrix, const Entry& other, DType dtype, const BoxMap& boxes) {
  drop(other);
  const Tensor& tensor = *other.tensor;
  const auto [entry, is_new] =
      fetch_shardings_.try_emplace({tensor_index_.form_of(matrix.number), 0, boxes.name, tensor.shape});
  if (is_new) entry->second = sharding_for_fetching(matrix, tensor.shape, boxes);
  const FetchSharding& sharding = entry->second;
  wanted_.add_buffer({tensor.name, dtype}, sharding.number, std::span(&tensor, 1));
  for (const Use& use : uses_[other.number]) fetches_from_origins_ |= use.row < pipeline_.own_rows_;
  const std::int64_t first = fetched_.emplace_back(workspace().reserve(sharding.elements * size_of(dtype))).begin;
  return [&sharding, first, dtype, boxes](const Rect& rect) {
    return first + sharding.offsets.at(boxes.apply(rect.box())) * size_of(dtype);
  };
}

Sharding Pass::sharding_for_making(const Use& use, const DerivedTensor& derived) const {
  const int number = tensor_index_.tables().buffers[use.row].sharding;
  const std::vector<Shard>& shards = tensor_index_.tables().shardings[number].shards;
  Sharding sharding{{derived.tensor.shape}, {}};
  for (const Shard& shard : shards) sharding.shards.push_back({shard.ranks, {0}, {}});
  for (const auto& [shard, slice] : tensor_index_.slices_of(number, use.member)) {
    append_box(sharding.shards[shard - shards.data()], derived.boxes.apply(slice->box));
  }
  return sharding;
}

void Pass::make(const Entry& matrix, const DerivedTensor& derived,
                const std::function<Formula(const Formula&)>& derive) {
  add_buffers(matrix, derived, [&](TransformedSource& rank, std::vector<FormulaView> views) {
    for (FormulaView& view : views) {
      Formula formula = derive(view.formula());
      formula.rect = Rect::of(derived.boxes.apply(view.rect().box()));
      view = view.with(formula);
    }
    rank.add(derived.tensor.name, derived.dtype, std::move(views));
  });
}

void Pass::keep(const Entry& matrix, const DerivedTensor& derived,
                const std::function<void(const FormulaView&, std::int64_t)>& tell) {
  const auto bytes_for = [&](const FormulaView& view) {
    return element_count(derived.boxes.apply(view.rect().box())) * size_of(derived.dtype);
  };
  add_buffers(matrix, derived, [&](TransformedSource& rank, const std::vector<FormulaView>& views) {
    const Interval kept =
        workspace().reserve(std::transform_reduce(views.begin(), views.end(), std::int64_t{0}, std::plus(), bytes_for));
    rank.add(kept);
    for (std::int64_t first = kept.begin; const FormulaView& view : views) {
      tell(view, first);
      first += bytes_for(view);
    }
  });
}

void Pass::add_buffers(const Entry& matrix, const DerivedTensor& derived,
                       const std::function<void(TransformedSource&, std::vector<FormulaView>)>& add) {
  const std::vector<Use>& uses = uses_[matrix.number];
  for (std::size_t use = 0; use < uses.size(); ++use) {
    // The planner would refuse this, but it will not see the matrix.
    if (const DType dtype = tensor_index_.tables().buffers[uses[use].row].label.dtype;
        !can_deliver(dtype, matrix.dtype)) {
      fail("the source holds {} as both {} and {}", matrix.tensor->name, to_string(matrix.dtype), to_string(dtype));
    }
    const auto [sharding, is_new] = made_shardings_.try_emplace(
        {tensor_index_.form_of(matrix.number), use, derived.boxes.name, derived.tensor.shape});
    if (is_new) sharding->second = next_.add_sharding(sharding_for_making(uses[use], derived));
    made_rows_.push_back({derived.tensor, derived.dtype, sharding->second});
    for (auto& [rank, views] : views_here(uses[use], derived)) add(*locals_[rank].rank, std::move(views));
  }
}

std::map<int, std::vector<FormulaView>> Pass::views_here(const Use& use, const DerivedTensor& derived) const {
  const BufferRow& row = tensor_index_.tables().buffers[use.row];
  std::map<int, std::vector<FormulaView>> by_rank;
  for (const TransformedSource& rank : pipeline_.ranks_) {
    if (locals_[rank.rank()].buffer_of_row.contains(use.row)) by_rank.try_emplace(rank.rank());
  }
  if (by_rank.empty()) return by_rank;
  for (const auto& [shard, slice] : tensor_index_.slices_of(row.sharding, use.member)) {
    for (const int rank : shard->ranks) {
      const Local& local = locals_[rank];
      if (local.rank == nullptr || element_count(derived.boxes.apply(slice->box)) == 0) continue;
      by_rank.at(rank).push_back(local.rank->view_of(local.buffer_of_row.at(use.row), row.label.dtype, *slice));
    }
  }
  return by_rank;
}

/// Every buffer stays, even if nothing is left in it, so that all keep their numbers.
void Pass::keep_rows() {
  const LayoutTables& tables = tensor_index_.tables();
  std::map<std::pair<int, std::vector<bool>>, int> shardings;
  for (const BufferRow& row : tables.buffers) {
    std::vector<bool> kept;
    std::vector<Tensor> members;
    for (const int tensor : row.tensors) {
      kept.push_back(!dropped_[tensor]);
      if (kept.back()) members.push_back(tables.tensors[tensor]);
    }
    const auto [sharding, is_new] = shardings.try_emplace({row.sharding, kept});
    if (is_new) sharding->second = next_.add_sharding(keep_members(tables.shardings[row.sharding], kept));
    next_.add_buffer(row.label, sharding->second, members);
  }
}

/// A process takes each step even if it has nothing to do in it, since all agree after each.
void Pass::add_steps() {
  if (!fetched_.empty()) pipeline_.add_exchange(std::move(wanted_).build(), std::move(fetched_), fetches_from_origins_);
  pipeline_.add_tasks(std::move(tasks_), {first_byte_, workspace().size()});
}

void Pass::finish() && {
  if (made_rows_.empty() && std::ranges::find(dropped_, true) == dropped_.end()) return;
  add_steps();
  keep_rows();
  for (const MadeRow& row : made_rows_)
    next_.add_buffer({row.tensor.name, row.dtype}, row.sharding, std::span(&row.tensor, 1));
  pipeline_.layout_ = std::move(next_).build();

  if (!only_) return;
  for (const Entry& entry : tensors_.entries()) {
    if (dropped_[entry.number]) only_->erase(entry.tensor->name);
  }
  for (const MadeRow& row : made_rows_) only_->insert(row.tensor.name);
  pipeline_.only_->assign(only_->begin(), only_->end());
  std::ranges::sort(*pipeline_.only_);
}

}  // namespace reshard::transforms
