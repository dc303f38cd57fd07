#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/cuda/reach.h"
#include "backends/cuda/tables.h"

namespace reshard::cuda {

/// Runs the batches that one launch cannot: those with a buffer that the kernel does not reach, or with no uploaded
/// table. It cuts them into crates of pinned memory, several under way at once. The CPU loads a crate with the sources
/// that are out of reach, already cast; the kernel runs all its copies and tallies them; and the CPU unloads it into
/// the targets that are out of reach.
class Ferry {
 public:
  Ferry(const Gpu& gpu, const Reach& reach, std::unique_ptr<Device> cpu);

  /// `base` is the kernel's argument, but for the table.
  void start(const Batch& batch, int event, const Launch& base);
  [[nodiscard]] bool is_running(int event) const { return jobs_[event].is_queued || jobs_[event].crates > 0; }
  [[nodiscard]] bool is_idle() const { return running_ == 0; }

  /// Moves every crate on as far as it can go without waiting. Returns whether anything happened.
  bool advance();
  /// As Device's. A crate that has failed counts as finished.
  [[nodiscard]] std::exception_ptr take_failure() noexcept;

  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] std::size_t device_bytes() const { return crates_.size() * crates_.front().table.device().size(); }
  [[nodiscard]] std::size_t pinned_bytes() const { return device_bytes() + cargo_.bytes.size(); }

 private:
  struct Job {
    Batch batch;
    Launch base;
    // The first element that is in no crate yet.
    std::size_t copy = 0;
    std::int64_t row = 0;
    std::int64_t column = 0;
    int crates = 0;  // Under way.
    bool is_queued = false;
  };

  enum class Stage { free, loading, crossing, unloading };

  struct Crate {
    Memory cargo;
    Mirror table;
    Event crossed;
    std::vector<Copy> loads = {};
    std::vector<Copy> copies = {};
    std::vector<Copy> unloads = {};
    Stage stage = Stage::free;
    Job* job = nullptr;
  };

  void step(Crate& crate, int number);
  void fill(Crate& crate, Job& job) const;
  /// Returns the bytes of cargo that `part` takes, from `offset` on.
  std::int64_t stow(Crate& crate, const Copy& part, std::int64_t offset) const;
  void cross(Crate& crate);
  void hand_to_cpu(const Crate& crate, std::span<const Copy> copies, int number);
  void finish(Crate& crate);

  const Gpu& gpu_;
  const Reach& reach_;
  OwnedStream stream_;
  Allocation cargo_;
  Tables tables_;
  std::vector<Crate> crates_;
  std::array<Job, Device::kEvents> jobs_{};
  std::array<Job*, Device::kEvents> queue_{};
  std::size_t head_ = 0;
  std::size_t tail_ = 0;
  int running_ = 0;
  std::exception_ptr failure_;
  std::unique_ptr<Device> cpu_;
};

}  // namespace reshard::cuda
