// These cut copies into tasks, each of which a device runs as one batch.
#pragma once

#include <cstdint>
#include <vector>

#include "interface/layout/tables.h"
#include "interface/pass.h"
#include "resharder/plan/copy_table.h"

namespace reshard {

/// Runs each of `tasks` as `batch` with its copies, and returns when all have ended. Throws the device's first failure.
void run_tasks(Device& device, std::span<const Task> tasks, Batch batch);

/// Where `box` lies in the buffer with `number`, of which `slice` holds it.
[[nodiscard]] MemoryView view_of(std::int32_t number, DType dtype, const Slice& slice, const Box& box);
/// Where a range of a buffer's elements lies, as the box {range}.
[[nodiscard]] MemoryView view_of(std::int32_t number, DType dtype, Interval range);

// Long enough to hide the cost of a launch, and short enough that a waiting bucket is soon served.
constexpr std::int64_t kCpuTaskBytes = std::int64_t{1} << 20;
constexpr std::int64_t kGpuTaskBytes = std::int64_t{256} << 20;

/// Deals copies that need no bucket into tasks of an even size.
class TaskSplitter {
 public:
  explicit TaskSplitter(std::vector<Task>& tasks, std::int64_t task_bytes = kCpuTaskBytes)
      : tasks_(tasks), task_bytes_(task_bytes) {}

  void add(int step, const Box& box, const MemoryView& from, const MemoryView& to, const DigestSlot& entry = {});
  /// Ends the task that is being filled. It must follow the last copy of each step.
  void close();

 private:
  std::vector<Task>& tasks_;
  std::int64_t task_bytes_;
  Task open_;
  std::int64_t bytes_ = 0;
};

}  // namespace reshard
