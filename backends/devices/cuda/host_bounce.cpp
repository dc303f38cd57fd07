#include "backends/devices/cuda/host_bounce.h"

#include <algorithm>
#include <utility>

#include "interface/layout/geometry.h"

namespace reshard::cuda {
namespace {

// A bounce buffer takes several times as long to cross PCIe as to launch.
constexpr std::int64_t kPinnedBytes = std::int64_t{2} << 20;
constexpr std::int64_t kPinnedAlignment = 64;
constexpr std::size_t kBounceCopies = 256;
constexpr std::int64_t kBounceUnits = std::int64_t{1} << 22;
constexpr int kMaxBounces = 18;

}  // namespace

HostBounce::HostBounce(const Gpu& gpu, const AddressTable& address_table, std::unique_ptr<Device> cpu)
    : gpu_(gpu), address_table_(address_table), stream_(gpu.make_stream()), cpu_(std::move(cpu)) {
  // Each thread has one bounce buffer in hand and one waiting, and two are crossing.
  const int count = std::min(2 * cpu_->lanes() + 2, kMaxBounces);
  pinned_ = gpu.allocate_pinned(count * kPinnedBytes);
  const std::size_t table_bytes = tables_.reserve(kBounceCopies, kBounceUnits);
  for (int number = 0; number < count; ++number) {
    BounceBuffer& bounce = bounces_.emplace_back(BounceBuffer{
        pinned_.bytes.subspan(number * kPinnedBytes, kPinnedBytes), PinnedPair(gpu, table_bytes), gpu.make_event()});
    for (std::vector<Copy>* list : {&bounce.loads, &bounce.copies, &bounce.unloads}) list->reserve(kBounceCopies);
  }
}

void HostBounce::start(const Batch& batch, int event, const Launch& base) {
  jobs_[event] = {.batch = batch, .base = base, .is_queued = true};
  queue_[tail_++ % queue_.size()] = &jobs_[event];
  ++running_;
}

bool HostBounce::advance() {
  if (running_ == 0) return false;
  bool moved = false;
  for (int number = 0; number < std::ssize(bounces_); ++number) {
    BounceBuffer& bounce = bounces_[number];
    const State before = bounce.state;
    try {
      step(bounce, number);
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
      finish(bounce);
    }
    moved |= bounce.state != before;
  }
  return cpu_->help() || moved;
}

void HostBounce::step(BounceBuffer& bounce, int number) {
  if (bounce.state == State::free && head_ < tail_) {
    Job& job = *queue_[head_ % queue_.size()];
    fill(bounce, job);
    job.is_queued = job.copy < job.batch.copies.size();
    if (!job.is_queued) ++head_;
    ++job.bounces;
    bounce.job = &job;
    bounce.state = State::loading;
    hand_to_cpu(bounce, bounce.loads, number);
  }
  if (bounce.state == State::loading && cpu_->finished(number)) {
    launch_bounce(bounce);
    bounce.state = State::running;
  } else if (bounce.state == State::running && gpu_.reached(bounce.kernel_done)) {
    hand_to_cpu(bounce, bounce.unloads, number);
    bounce.state = State::unloading;
  }
  if (bounce.state == State::unloading && cpu_->finished(number)) finish(bounce);
}

void HostBounce::fill(BounceBuffer& bounce, Job& job) const {
  for (std::vector<Copy>* list : {&bounce.loads, &bounce.copies, &bounce.unloads}) list->clear();
  std::int64_t bytes = 0;
  std::int64_t units = 0;
  while (job.copy < job.batch.copies.size() && bounce.copies.size() < kBounceCopies && bytes < kPinnedBytes &&
         units < kBounceUnits) {
    const Copy& copy = job.batch.copies[job.copy];
    const std::int64_t size = size_of(copy.to.dtype);
    std::int64_t room = (kBounceUnits - units) * unit_elements(size);
    if (!address_table_.covers({&copy, 1})) room = std::min(room, (kPinnedBytes - bytes) / size);

    // Whole rows if one fits, and else as much of one as does.
    const std::int64_t row_room = round_up(std::max(copy.columns, 1), unit_elements(size));
    const std::int64_t rows = job.column == 0 ? std::min(copy.rows - job.row, room / row_room) : 0;
    const std::int64_t columns = std::min(copy.columns - job.column, room);
    const Copy part = copy.some_rows(job.row, std::max<std::int64_t>(rows, 1)).some_columns(job.column, columns);
    if (copy.rows > 0 && copy.columns > 0) {
      bytes += add_copy(bounce, part, bytes);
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

std::int64_t HostBounce::add_copy(BounceBuffer& bounce, const Copy& part, std::int64_t offset) const {
  Copy& on_gpu = bounce.copies.emplace_back(part);
  const bool loads = address_table_.misses(part.from);
  const bool unloads = address_table_.misses(part.to);
  if (!loads && !unloads) return 0;

  // To the CPU, the pinned memory is its batch's bucket.
  const std::int64_t size = size_of(part.to.dtype);
  Copy::End added{offset, part.columns * size, size, Copy::kBucket, part.to.dtype};
  if (loads) bounce.loads.push_back({part.from, added, part.rows, part.columns});
  if (unloads) bounce.unloads.push_back({added, part.to, part.rows, part.columns});
  added.buffer = kPinned;
  (loads ? on_gpu.from : on_gpu.to) = added;
  if (loads && unloads) on_gpu.to.buffer = Copy::kNowhere;
  return round_up(part.rows * added.row_stride, kPinnedAlignment);
}

void HostBounce::launch_bounce(BounceBuffer& bounce) {
  tables_.clear();
  const Tables::Table table = tables_.add(bounce.copies);
  tables_.write(bounce.table.host.bytes.data());
  gpu_.copy(bounce.table.device.bytes.data(), bounce.table.host.bytes.first(tables_.bytes()), stream());
  Launch base = bounce.job->base;
  base.pinned = address_of(bounce.pinned.data());
  address_table_.launch(bounce.copies, tables_.launch_of(table, bounce.table.device.bytes.data(), base), stream());
  gpu_.record(bounce.kernel_done, stream());
}

void HostBounce::hand_to_cpu(const BounceBuffer& bounce, std::span<const Copy> copies, int number) {
  if (copies.empty()) return;
  const Batch& batch = bounce.job->batch;
  cpu_->launch({copies, batch.buffers, bounce.pinned.data(), batch.bypass_cache}, number);
}

void HostBounce::finish(BounceBuffer& bounce) {
  bounce.state = State::free;
  if (--bounce.job->bounces == 0 && !bounce.job->is_queued) --running_;
}

std::exception_ptr HostBounce::take_failure() noexcept {
  const std::exception_ptr on_cpu = cpu_->take_failure();
  const std::exception_ptr on_gpu = std::exchange(failure_, nullptr);
  return on_gpu ? on_gpu : on_cpu;
}

}  // namespace reshard::cuda
