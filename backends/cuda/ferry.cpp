#include "backends/cuda/ferry.h"

#include <algorithm>
#include <utility>

#include "interface/geometry.h"

namespace reshard::cuda {
namespace {

// A crate takes several times as long to cross PCIe as to launch.
constexpr std::int64_t kCargoBytes = std::int64_t{2} << 20;
constexpr std::int64_t kCargoAlignment = 64;
constexpr std::size_t kCrateCopies = 256;
constexpr std::int64_t kCrateUnits = std::int64_t{1} << 22;
constexpr int kMaxCrates = 18;

}  // namespace

Ferry::Ferry(const Gpu& gpu, const Reach& reach, std::unique_ptr<Device> cpu)
    : gpu_(gpu), reach_(reach), stream_(gpu.make_stream()), cpu_(std::move(cpu)) {
  // Each thread has one crate in hand and one waiting, and two are crossing.
  const int count = std::min(2 * cpu_->lanes() + 2, kMaxCrates);
  cargo_ = gpu.allocate_pinned(count * kCargoBytes);
  const std::size_t table_bytes = tables_.reserve(kCrateCopies, kCrateUnits);
  for (int number = 0; number < count; ++number) {
    Crate& crate = crates_.emplace_back(
        Crate{cargo_.bytes.subspan(number * kCargoBytes, kCargoBytes), Mirror(gpu, table_bytes), gpu.make_event()});
    for (std::vector<Copy>* list : {&crate.loads, &crate.copies, &crate.unloads}) list->reserve(kCrateCopies);
  }
}

void Ferry::start(const Batch& batch, int event, const Launch& base) {
  jobs_[event] = {.batch = batch, .base = base, .is_queued = true};
  queue_[tail_++ % queue_.size()] = &jobs_[event];
  ++running_;
}

bool Ferry::advance() {
  if (is_idle()) return false;
  bool moved = false;
  for (int number = 0; number < std::ssize(crates_); ++number) {
    Crate& crate = crates_[number];
    const Stage before = crate.stage;
    try {
      step(crate, number);
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
      finish(crate);
    }
    moved |= crate.stage != before;
  }
  return cpu_->help() || moved;
}

void Ferry::step(Crate& crate, int number) {
  if (crate.stage == Stage::free && head_ < tail_) {
    Job& job = *queue_[head_ % queue_.size()];
    fill(crate, job);
    job.is_queued = job.copy < job.batch.copies.size();
    if (!job.is_queued) ++head_;
    ++job.crates;
    crate.job = &job;
    crate.stage = Stage::loading;
    hand_to_cpu(crate, crate.loads, number);
  }
  if (crate.stage == Stage::loading && cpu_->finished(number)) {
    cross(crate);
    crate.stage = Stage::crossing;
  } else if (crate.stage == Stage::crossing && gpu_.reached(crate.crossed)) {
    hand_to_cpu(crate, crate.unloads, number);
    crate.stage = Stage::unloading;
  }
  if (crate.stage == Stage::unloading && cpu_->finished(number)) finish(crate);
}

void Ferry::fill(Crate& crate, Job& job) const {
  for (std::vector<Copy>* list : {&crate.loads, &crate.copies, &crate.unloads}) list->clear();
  std::int64_t bytes = 0;
  std::int64_t units = 0;
  while (job.copy < job.batch.copies.size() && crate.copies.size() < kCrateCopies && bytes < kCargoBytes &&
         units < kCrateUnits) {
    const Copy& copy = job.batch.copies[job.copy];
    const std::int64_t size = size_of(copy.to.dtype);
    std::int64_t room = (kCrateUnits - units) * unit_elements(size);
    if (!reach_.covers({&copy, 1})) room = std::min(room, (kCargoBytes - bytes) / size);

    // Whole rows if one fits, and else as much of one as does.
    const std::int64_t row_room = round_up(std::max(copy.columns, 1), unit_elements(size));
    const std::int64_t rows = job.column == 0 ? std::min(copy.rows - job.row, room / row_room) : 0;
    const std::int64_t columns = std::min(copy.columns - job.column, room);
    const Copy part = copy.some_rows(job.row, std::max<std::int64_t>(rows, 1)).some_columns(job.column, columns);
    if (copy.rows > 0 && copy.columns > 0) {
      bytes += stow(crate, part, bytes);
      units += units_of(part);
    }

    job.column += columns;
    if (job.column < copy.columns) continue;
    job.column = 0;
    job.row += part.rows;
    if (job.row < copy.rows) continue;
    job.row = 0;
    ++job.copy;
  }
}

std::int64_t Ferry::stow(Crate& crate, const Copy& part, std::int64_t offset) const {
  Copy& on_gpu = crate.copies.emplace_back(part);
  const bool loads = reach_.misses(part.from);
  const bool unloads = reach_.misses(part.to);
  if (!loads && !unloads) return 0;

  // To the CPU, the cargo is its batch's bucket.
  const std::int64_t size = size_of(part.to.dtype);
  Copy::End stowed{offset, part.columns * size, size, Copy::kBucket, part.to.dtype};
  if (loads) crate.loads.push_back({part.from, stowed, part.rows, part.columns});
  if (unloads) crate.unloads.push_back({stowed, part.to, part.rows, part.columns});
  stowed.buffer = kCargo;
  (loads ? on_gpu.from : on_gpu.to) = stowed;
  if (loads && unloads) on_gpu.to.buffer = Copy::kNowhere;
  return round_up(part.rows * stowed.row_stride, kCargoAlignment);
}

void Ferry::cross(Crate& crate) {
  tables_.clear();
  const Tables::Table table = tables_.add(crate.copies);
  tables_.write(crate.table.host().data());
  gpu_.copy(crate.table.device().data(), crate.table.host().first(tables_.bytes()), stream());
  Launch base = crate.job->base;
  base.cargo = address_of(crate.cargo.data());
  reach_.launch(crate.copies, tables_.launch_of(table, crate.table.device().data(), base), stream());
  gpu_.record(crate.crossed, stream());
}

void Ferry::hand_to_cpu(const Crate& crate, std::span<const Copy> copies, int number) {
  if (copies.empty()) return;
  const Batch& batch = crate.job->batch;
  cpu_->launch({copies, batch.buffers, crate.cargo.data(), batch.bypass_cache}, number);
}

void Ferry::finish(Crate& crate) {
  crate.stage = Stage::free;
  if (--crate.job->crates == 0 && !crate.job->is_queued) --running_;
}

std::exception_ptr Ferry::take_failure() noexcept {
  const std::exception_ptr on_cpu = cpu_->take_failure();
  const std::exception_ptr on_gpu = std::exchange(failure_, nullptr);
  return on_gpu ? on_gpu : on_cpu;
}

}  // namespace reshard::cuda
