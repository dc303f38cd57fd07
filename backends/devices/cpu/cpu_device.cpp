#include "backends/devices/cpu/cpu_device.h"

#include <algorithm>

#include "backends/devices/cpu/batch.h"
#include "backends/devices/cpu/computed_buffer.h"
#include "backends/devices/cpu/reading.h"
#include "interface/support/deadline.h"

namespace reshard {
namespace {

// Batches follow one another within microseconds, and waking a sleeping thread takes longer than that.
constexpr Seconds kPollBeforeSleeping = std::chrono::microseconds(200);

std::int64_t bytes_into_bucket(const Batch& batch) {
  std::int64_t bytes = 0;
  if (batch.bucket == nullptr) return bytes;
  for (const Copy& copy : batch.copies) {
    // An unpack writes nothing there.
    if (copy.from.buffer == Copy::kBucket) break;
    if (copy.to.buffer == Copy::kBucket) bytes += copy.to.column_stride * copy.columns * copy.rows;
  }
  return bytes;
}

}  // namespace

CpuDevice::CpuDevice(int threads)
    : lanes_(threads), scratch_(Mapping::anonymous(kScratchBytes * threads)), tuners_(threads) {
  try {
    for (int lane = 1; lane < threads; ++lane) workers_.emplace_back([this, lane] { work(lane); });
  } catch (...) {
    stop();
    throw;
  }
}

CpuDevice::~CpuDevice() { stop(); }

void CpuDevice::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void CpuDevice::add_job(const Job& job) {
  running_[job.event].store(true, std::memory_order_relaxed);
  {
    const std::lock_guard lock(mutex_);
    queue_[(head_ + queued_++) % kEvents] = job;
  }
  wake_.notify_one();
}

bool CpuDevice::finished(int event) { return !running_[event].load(std::memory_order_acquire); }

bool CpuDevice::help() {
  const std::optional<Job> job = take_job();
  if (job) run(*job, 0);
  return job.has_value();
}

void CpuDevice::drain() noexcept {
  while (help()) {
  }
  for (int event = 0; event < kEvents; ++event) {
    for (Backoff backoff; !finished(event);) backoff.pause();
  }
}

std::exception_ptr CpuDevice::take_failure() noexcept {
  if (!failed_) return nullptr;
  const std::lock_guard lock(mutex_);
  failed_ = false;
  return std::exchange(failure_, nullptr);
}

std::span<std::byte> CpuDevice::open_workspace(std::int64_t bytes, std::span<const ComputedBuffer> /*computed*/) {
  workspace_.resize(bytes);
  return workspace_;
}

void CpuDevice::find_maxima(std::span<const Location> buffers) {
  next_row_of_blocks_ = 0;
  for (int event = 0; event < std::min(lanes_, kEvents); ++event) add_job({{{}, buffers}, event, true});
  drain();
  if (const std::exception_ptr failure = take_failure()) std::rethrow_exception(failure);
}

std::optional<CpuDevice::Job> CpuDevice::take_job() {
  if (queued_ == 0) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (queued_ == 0) return std::nullopt;
  --queued_;
  return queue_[head_++ % kEvents];
}

void CpuDevice::run(const Job& job, int lane) noexcept {
  try {
    if (job.finds_maxima) find_some_maxima(job.batch.buffers, next_row_of_blocks_);
    PackTuner& tuner = tuners_[lane];
    const std::int64_t packed = bytes_into_bucket(job.batch);
    const Clock::time_point start = packed > 0 ? Clock::now() : Clock::time_point();
    run_batch(job.batch, scratch_.bytes().subspan(lane * kScratchBytes, kScratchBytes), tuner.stores());
    if (packed > 0) tuner.record(Seconds(Clock::now() - start).count() / static_cast<double>(packed));
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    failed_ = true;
  }
  running_[job.event].store(false, std::memory_order_release);
}

void CpuDevice::work(int lane) {
  while (true) {
    while (const std::optional<Job> job = take_job()) run(*job, lane);
    if (wait_until(after(kPollBeforeSleeping), [&] { return queued_ > 0; })) continue;
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || queued_ > 0; });
    if (stopping_) return;
  }
}

}  // namespace reshard
