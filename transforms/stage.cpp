#include "transforms/stage.h"

#include <numeric>
#include <set>

#include "interface/casts.h"
#include "interface/fail.h"
#include "interface/geometry.h"

namespace reshard::transforms {
namespace {

/// `cut` with only the members that are `kept`.
Cut keep_members(const Cut& cut, const std::vector<bool>& kept) {
  Cut left;
  std::vector<int> numbers;
  for (std::size_t member = 0; member < kept.size(); ++member) {
    numbers.push_back(static_cast<int>(left.members.size()));
    if (kept[member]) left.members.push_back(cut.members[member]);
  }
  left.shares = cut.shares;
  for (Share& share : left.shares) {
    std::erase_if(share.parts, [&](const Part& part) { return !kept[part.member]; });
    for (Part& part : share.parts) part.member = numbers[part.member];
  }
  return left;
}

/// Adds `box` at the end of a share that is flat.
void append_box(Share& share, Box box) {
  const std::int64_t offset = std::exchange(share.shape[0], share.shape[0] + element_count(box));
  share.parts.push_back({0, std::move(box), offset});
}

}  // namespace

Directory::Directory(Layout layout) : layout_(std::move(layout)) {
  for (const DType dtype : stored_types(layout_)) {
    const int number = static_cast<int>(entries_.size());
    entries_.push_back({number, &layout_.tensors()[number], dtype});
    numbers_.emplace(layout_.tensors()[number].name, number);
  }
}

const Directory::Entry* Directory::find(const std::string& name) const {
  const auto found = numbers_.find(name);
  return found == numbers_.end() ? nullptr : &entries_[found->second];
}

Stage::Stage(Pipeline& pipeline)
    : pipeline_(pipeline),
      catalog_(pipeline.layout_),
      tensors_(pipeline.layout_),
      uses_(tensors_.entries().size()),
      locals_(pipeline.layout_.ranks()),
      dropped_(uses_.size()),
      next_(pipeline.layout_.ranks()),
      wanted_(pipeline.processes_),
      first_byte_(pipeline.workspace_.size()) {
  if (pipeline.only_) only_.emplace(pipeline.only_->begin(), pipeline.only_->end());
  const std::vector<BufferRow>& rows = catalog_.tables().buffers;
  for (int row = 0; row < std::ssize(rows); ++row) {
    for (int member = 0; member < std::ssize(rows[row].tensors); ++member) {
      uses_[rows[row].tensors[member]].push_back({row, member});
    }
  }
  for (LocalRank& rank : pipeline.ranks_) {
    Local& local = locals_[rank.rank()] = {&rank, {}};
    for (const Holding& holding : holdings(pipeline.layout_, rank.rank())) {
      local.buffer_of_row.emplace(holding.index, local.buffer_of_row.size());
    }
  }
}

Stage::FetchCut Stage::cut_for_fetching(const Entry& matrix, const Shape& shape, const BoxMap& boxes) {
  std::vector<std::set<Box>> needs(pipeline_.processes_);
  for (const Catalog::Region& region : catalog_.regions_of(matrix.number)) {
    const Box box = boxes.apply(region.box);
    for (const Catalog::Replica& replica : region.replicas) needs[pipeline_.process_of_rank_[replica.rank]].insert(box);
  }
  Cut cut{{shape}, {}};
  for (int process = 0; process < pipeline_.processes_; ++process) {
    Share& share = cut.shares.emplace_back(Share{{process}, {0}, {}});
    for (const Box& box : needs[process]) append_box(share, box);
  }
  FetchCut made;
  made.elements = cut.shares[pipeline_.process_].shape[0];
  for (const Part& part : cut.shares[pipeline_.process_].parts) made.offsets.emplace(part.box, part.offset);
  made.number = wanted_.add_cut(std::move(cut));
  return made;
}

Stage::Fetched Stage::fetch(const Entry& matrix, const Entry& other, DType dtype, const BoxMap& boxes) {
  drop(other);
  const Tensor& tensor = *other.tensor;
  const auto [entry, is_new] = fetch_cuts_.try_emplace({catalog_.form_of(matrix.number), 0, boxes.name, tensor.shape});
  if (is_new) entry->second = cut_for_fetching(matrix, tensor.shape, boxes);
  const FetchCut& cut = entry->second;
  wanted_.add_buffer({tensor.name, dtype}, cut.number, std::span(&tensor, 1));
  for (const Use& use : uses_[other.number]) fetches_from_origins_ |= use.row < pipeline_.own_rows_;
  const std::int64_t first = fetched_.emplace_back(workspace().reserve(cut.elements * size_of(dtype))).begin;
  return [&cut, first, dtype, boxes](const Rect& rect) {
    return first + cut.offsets.at(boxes.apply(rect.box())) * size_of(dtype);
  };
}

Cut Stage::cut_for_making(const Use& use, const Recipe& recipe) const {
  const int number = catalog_.tables().buffers[use.row].cut;
  const std::vector<Share>& shares = catalog_.tables().cuts[number].shares;
  Cut cut{{recipe.tensor.shape}, {}};
  for (const Share& share : shares) cut.shares.push_back({share.ranks, {0}, {}});
  for (const auto& [share, part] : catalog_.parts_of(number, use.member)) {
    append_box(cut.shares[share - shares.data()], recipe.boxes.apply(part->box));
  }
  return cut;
}

void Stage::make(const Entry& matrix, const Recipe& recipe, const std::function<Formula(const Formula&)>& derive) {
  add_buffers(matrix, recipe, [&](LocalRank& rank, std::vector<Patch> patches) {
    for (Patch& patch : patches) {
      Formula formula = derive(patch.formula());
      formula.rect = Rect::of(recipe.boxes.apply(patch.rect().box()));
      patch = patch.with(formula);
    }
    rank.add(recipe.tensor.name, recipe.dtype, std::move(patches));
  });
}

void Stage::keep(const Entry& matrix, const Recipe& recipe,
                 const std::function<void(const Patch&, std::int64_t)>& tell) {
  const auto bytes_for = [&](const Patch& patch) {
    return element_count(recipe.boxes.apply(patch.rect().box())) * size_of(recipe.dtype);
  };
  add_buffers(matrix, recipe, [&](LocalRank& rank, const std::vector<Patch>& patches) {
    const Interval kept = workspace().reserve(
        std::transform_reduce(patches.begin(), patches.end(), std::int64_t{0}, std::plus(), bytes_for));
    rank.add(kept);
    for (std::int64_t first = kept.begin; const Patch& patch : patches) {
      tell(patch, first);
      first += bytes_for(patch);
    }
  });
}

void Stage::add_buffers(const Entry& matrix, const Recipe& recipe,
                        const std::function<void(LocalRank&, std::vector<Patch>)>& add) {
  const std::vector<Use>& uses = uses_[matrix.number];
  for (std::size_t use = 0; use < uses.size(); ++use) {
    // The planner would refuse this, but it will not see the matrix.
    if (const DType dtype = catalog_.tables().buffers[uses[use].row].label.dtype; !can_deliver(dtype, matrix.dtype)) {
      fail("the source holds {} as both {} and {}", matrix.tensor->name, to_string(matrix.dtype), to_string(dtype));
    }
    const auto [cut, is_new] =
        made_cuts_.try_emplace({catalog_.form_of(matrix.number), use, recipe.boxes.name, recipe.tensor.shape});
    if (is_new) cut->second = next_.add_cut(cut_for_making(uses[use], recipe));
    made_rows_.push_back({recipe.tensor, recipe.dtype, cut->second});
    for (auto& [rank, patches] : patches_here(uses[use], recipe)) add(*locals_[rank].rank, std::move(patches));
  }
}

std::map<int, std::vector<Patch>> Stage::patches_here(const Use& use, const Recipe& recipe) const {
  const BufferRow& row = catalog_.tables().buffers[use.row];
  std::map<int, std::vector<Patch>> by_rank;
  for (const LocalRank& rank : pipeline_.ranks_) {
    if (locals_[rank.rank()].buffer_of_row.contains(use.row)) by_rank.try_emplace(rank.rank());
  }
  if (by_rank.empty()) return by_rank;
  for (const auto& [share, part] : catalog_.parts_of(row.cut, use.member)) {
    for (const int rank : share->ranks) {
      const Local& local = locals_[rank];
      if (local.rank == nullptr || element_count(recipe.boxes.apply(part->box)) == 0) continue;
      by_rank.at(rank).push_back(local.rank->patch_of(local.buffer_of_row.at(use.row), row.label.dtype, *part));
    }
  }
  return by_rank;
}

/// Every buffer stays, even if nothing is left in it, so that all keep their numbers.
void Stage::keep_rows() {
  const LayoutTables& tables = catalog_.tables();
  std::map<std::pair<int, std::vector<bool>>, int> cuts;
  for (const BufferRow& row : tables.buffers) {
    std::vector<bool> kept;
    std::vector<Tensor> members;
    for (const int tensor : row.tensors) {
      kept.push_back(!dropped_[tensor]);
      if (kept.back()) members.push_back(tables.tensors[tensor]);
    }
    const auto [cut, is_new] = cuts.try_emplace({row.cut, kept});
    if (is_new) cut->second = next_.add_cut(keep_members(tables.cuts[row.cut], kept));
    next_.add_buffer(row.label, cut->second, members);
  }
}

/// A process takes each step even if it has nothing to do in it, since all agree after each.
void Stage::add_steps() {
  if (!fetched_.empty()) pipeline_.add_exchange(std::move(wanted_).build(), std::move(fetched_), fetches_from_origins_);
  pipeline_.add_tasks(std::move(tasks_), {first_byte_, workspace().size()});
}

void Stage::finish() && {
  if (made_rows_.empty() && std::ranges::find(dropped_, true) == dropped_.end()) return;
  add_steps();
  keep_rows();
  for (const MadeRow& row : made_rows_)
    next_.add_buffer({row.tensor.name, row.dtype}, row.cut, std::span(&row.tensor, 1));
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
