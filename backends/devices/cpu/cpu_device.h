#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "backends/devices/cpu/pack_tuner.h"
#include "interface/device.h"
#include "interface/support/posix.h"

namespace reshard {

/// Runs batches on `threads` threads, of which the one that calls help() is the first.
///
/// It has its own queue, since a library's pool allocates for each task and wakes a sleeping thread for it. Here a
/// launch allocates nothing, workers poll before they sleep, the caller runs one batch at a time between polls of its
/// transports, and each thread keeps its own scratch memory and PackTuner.
class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads);
  CpuDevice(const CpuDevice&) = delete;
  CpuDevice& operator=(const CpuDevice&) = delete;
  ~CpuDevice() override;

  [[nodiscard]] int lanes() const override { return lanes_; }
  void launch(const Batch& batch, int event) override { add_job({batch, event}); }
  [[nodiscard]] bool finished(int event) override;
  bool help() override;
  void drain() noexcept override;
  [[nodiscard]] std::exception_ptr take_failure() noexcept override;

  [[nodiscard]] std::span<std::byte> open_workspace(std::int64_t bytes,
                                                    std::span<const ComputedBuffer> computed) override;
  void find_maxima(std::span<const Location> buffers) override;
  [[nodiscard]] Footprint footprint() const override { return {std::ssize(workspace_), 0}; }

 private:
  struct Job {
    Batch batch;
    int event = 0;
    bool finds_maxima = false;  // In the batch's buffers. It then has no copies.
  };

  void add_job(const Job& job);
  [[nodiscard]] std::optional<Job> take_job();
  void run(const Job& job, int lane) noexcept;
  void work(int lane);
  void stop() noexcept;

  int lanes_;
  Mapping scratch_;
  std::vector<PackTuner> tuners_;  // One for each lane.
  std::array<std::atomic<bool>, kEvents> running_{};
  std::atomic<bool> failed_ = false;
  std::vector<std::byte> workspace_;
  std::atomic<std::int64_t> next_row_of_blocks_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::array<Job, kEvents> queue_{};
  std::size_t head_ = 0;
  std::atomic<std::size_t> queued_ = 0;  // Changed under the mutex, and polled without it.
  std::exception_ptr failure_;
  bool stopping_ = false;

  std::vector<std::thread> workers_;
};

}  // namespace reshard
