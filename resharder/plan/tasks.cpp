#include "resharder/plan/tasks.h"

#include <algorithm>

#include "interface/layout/geometry.h"
#include "interface/support/deadline.h"

namespace reshard {

void run_tasks(Device& device, std::span<const Task> tasks, Batch batch) {
  const std::exception_ptr thrown = failure_of([&] {
    for (std::size_t index = 0; index < tasks.size() + Device::kEvents; ++index) {
      const auto event = static_cast<int>(index % Device::kEvents);
      for (Backoff backoff; index >= Device::kEvents && !device.finished(event);) {
        if (!device.help()) backoff.pause();
      }
      if (index >= tasks.size()) continue;
      batch.copies = tasks[index].copies;
      device.launch(batch, event);
    }
  });
  device.drain();
  if (thrown) std::rethrow_exception(thrown);
  if (const std::exception_ptr failure = device.take_failure()) std::rethrow_exception(failure);
}

MemoryView view_of(std::int32_t number, DType dtype, const Slice& slice, const Box& box) {
  return {number, dtype, (slice.offset + offset_within(slice.box, slice.strides, box)) * size_of(dtype), slice.strides};
}

MemoryView view_of(std::int32_t number, DType dtype, Interval range) {
  static constexpr std::int64_t kStill = 0;
  static constexpr std::int64_t kOnward = 1;
  if (number == Copy::kZeros) return {number, dtype, 0, {&kStill, 1}};
  return {number, dtype, range.begin * size_of(dtype), {&kOnward, 1}};
}

void TaskSplitter::add(int step, const Box& box, const MemoryView& from, const MemoryView& to,
                       const DigestSlot& entry) {
  open_.step = step;
  const std::int64_t size = size_of(to.dtype);
  for (std::int64_t done = 0, total = element_count(box); done < total;) {
    const Interval range{done, std::min(total, done + task_bytes_ / size)};
    append_copies(open_.copies, box, range, from, to, entry);
    bytes_ += range.size() * size;
    if (bytes_ >= task_bytes_) close();
    done = range.end;
  }
}

void TaskSplitter::close() {
  // A copy has no spare capacity, which adds up over a large model.
  if (!open_.copies.empty()) tasks_.push_back(open_);
  open_.copies.clear();
  bytes_ = 0;
}

}  // namespace reshard
