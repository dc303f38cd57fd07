#include "transforms/stage.h"

#include <numeric>
#include <set>

#include "interface/geometry.h"
#include "resharder/cpu/cpu_device.h"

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

/// Spreads `copies` over the device's threads.
void run_all(Device& device, std::span<const Copy> copies, std::span<const Location> buffers) {
  for (int event = 0; event < Device::kEvents; ++event) {
    const Interval some = chunk({0, std::ssize(copies)}, Device::kEvents, event);
    if (some.size() > 0) device.launch({copies.subspan(some.begin, some.size()), buffers}, event);
  }
  device.drain();
  if (const std::exception_ptr failure = device.take_failure()) std::rethrow_exception(failure);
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
      wanted_(pipeline.processes_) {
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
  const Memory memory = fetched_.emplace_back(allocate(cut.elements * size_of(dtype)));
  return [&cut, memory, dtype, boxes](const Patch& patch) {
    return memory.data() + cut.offsets.at(boxes.apply({patch.rect().rows, patch.rect().columns})) * size_of(dtype);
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

void Stage::make(const Entry& matrix, const Recipe& recipe) {
  const std::vector<Use>& uses = uses_[matrix.number];
  for (std::size_t use = 0; use < uses.size(); ++use) {
    const auto [cut, is_new] =
        made_cuts_.try_emplace({catalog_.form_of(matrix.number), use, recipe.boxes.name, recipe.tensor.shape});
    if (is_new) cut->second = next_.add_cut(cut_for_making(uses[use], recipe));
    made_rows_.push_back({recipe.tensor, recipe.dtype, cut->second});
    make_here(uses[use], recipe);
  }
}

void Stage::make_here(const Use& use, const Recipe& recipe) {
  const BufferRow& row = catalog_.tables().buffers[use.row];
  std::map<int, MadeBuffer> buffers;
  for (const LocalRank& rank : pipeline_.ranks_) {
    if (locals_[rank.rank()].buffer_of_row.contains(use.row)) buffers[rank.rank()].dtype = recipe.dtype;
  }
  if (buffers.empty()) return;
  for (const auto& [share, part] : catalog_.parts_of(row.cut, use.member)) {
    for (const int rank : share->ranks) {
      const Local& local = locals_[rank];
      if (local.rank == nullptr) continue;
      const Rect rect = Rect::of(recipe.boxes.apply(part->box));
      if (rect.elements() == 0) continue;
      const Patch patch(*local.rank, local.buffer_of_row.at(use.row), row.label.dtype, *part);
      buffers.at(rank).parts.push_back({rect, recipe.maker(patch)});
    }
  }
  for (auto& [rank, buffer] : buffers) {
    if (recipe.ahead) {
      make_ahead(*locals_[rank].rank, std::move(buffer));
    } else {
      locals_[rank].rank->add(std::move(buffer));
    }
  }
}

/// A copy for each row, from the buffer as it is made to the memory that keeps it.
void Stage::make_ahead(LocalRank& rank, MadeBuffer buffer) {
  const auto from = static_cast<std::int32_t>(ahead_buffers_.size());
  const std::int64_t size = size_of(buffer.dtype);
  std::int64_t bytes = 0;
  for (const MadeBuffer::Part& part : buffer.parts) {
    const auto columns = static_cast<std::int32_t>(part.rect.columns.size());
    for (std::int64_t row = 0; row < part.rect.rows.size(); ++row, bytes += columns * size) {
      ahead_copies_.push_back(
          {{bytes, 0, size, from, buffer.dtype}, {bytes, 0, size, from + 1, buffer.dtype}, 1, columns});
    }
  }
  const std::size_t number = rank.add(std::move(buffer));
  const Memory memory = allocate(bytes);
  rank.keep_in(number, memory);
  ahead_buffers_.push_back({nullptr, &rank, number});
  ahead_buffers_.push_back({memory.data()});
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
  if (!fetched_.empty()) pipeline_.add_exchange(std::move(wanted_).build(), std::move(fetched_));
  const auto device = ahead_copies_.empty() ? nullptr : std::make_shared<CpuDevice>(pipeline_.threads_);
  pipeline_.steps_.push_back(
      {[device, tasks = std::move(tasks_), copies = std::move(ahead_copies_), buffers = std::move(ahead_buffers_)] {
        for (const std::function<void()>& task : tasks) task();
        if (device) run_all(*device, copies, buffers);
      }});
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
