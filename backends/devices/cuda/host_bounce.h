#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/devices/cuda/address_table.h"
#include "backends/devices/cuda/tables.h"

namespace reshard::cuda {

/// Runs the batches that one launch cannot: those with a buffer that the kernel does not reach, or with no uploaded
/// table. It cuts them into bounce buffers of pinned memory, several under way at once. The CPU loads a bounce buffer
/// with the sources that are out of reach, already cast; the kernel runs all its copies and digests them; and the CPU
/// unloads it into the targets that are out of reach.
class HostBounce {
 public:
  HostBounce(const Gpu& gpu, const AddressTable& address_table, std::unique_ptr<Device> cpu);

  /// `base` is the kernel's argument, but for the table.
  void start(const Batch& batch, int event, const Launch& base);
  [[nodiscard]] bool is_running(int event) const { return jobs_[event].is_queued || jobs_[event].bounces > 0; }

  /// Moves every bounce buffer on as far as it can go without waiting. Returns whether anything happened.
  bool advance();
  /// As Device's. A bounce buffer that has failed counts as finished.
  [[nodiscard]] std::exception_ptr take_failure() noexcept;

  [[nodiscard]] Device& cpu() const { return *cpu_; }
  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] std::size_t device_bytes() const {
    return bounces_.size() * bounces_.front().table.device.bytes.size();
  }
  [[nodiscard]] std::size_t pinned_bytes() const { return device_bytes() + pinned_.bytes.size(); }

 private:
  struct Job {
    Batch batch;
    Launch base;
    // The first element that is in no bounce buffer yet.
    std::size_t copy = 0;
    std::int64_t row = 0;
    std::int64_t column = 0;
    int bounces = 0;  // Under way.
    bool is_queued = false;
  };

  enum class State { free, loading, running, unloading };

  struct BounceBuffer {
    Memory pinned;
    PinnedPair table;
    Event kernel_done;
    std::vector<Copy> loads = {};
    std::vector<Copy> copies = {};
    std::vector<Copy> unloads = {};
    State state = State::free;
    Job* job = nullptr;
  };

  void step(BounceBuffer& bounce, int number);
  void fill(BounceBuffer& bounce, Job& job) const;
  /// Returns the bytes of pinned memory that `part` takes, from `offset` on.
  std::int64_t add_copy(BounceBuffer& bounce, const Copy& part, std::int64_t offset) const;
  void launch_bounce(BounceBuffer& bounce);
  void hand_to_cpu(const BounceBuffer& bounce, std::span<const Copy> copies, int number);
  void finish(BounceBuffer& bounce);

  const Gpu& gpu_;
  const AddressTable& address_table_;
  OwnedStream stream_;
  Allocation pinned_;
  Tables tables_;
  std::vector<BounceBuffer> bounces_;
  std::array<Job, Device::kEvents> jobs_{};
  std::array<Job*, Device::kEvents> queue_{};
  std::size_t head_ = 0;
  std::size_t tail_ = 0;
  int running_ = 0;
  std::exception_ptr failure_;
  std::unique_ptr<Device> cpu_;
};

}  // namespace reshard::cuda
