#pragma once

#include <span>
#include <string>
#include <vector>

#include <reshard/sink.h>

#include "resharder/plan/schedule.h"

namespace reshard {

/// The memory in which groups are assembled, and their tables of contents.
class GroupBuffers {
 public:
  /// `sinks` are the schedule's target ranks, in order. Points the grouped buffers' `locations` at this memory.
  GroupBuffers(const Schedule& schedule, std::span<Sink* const> sinks, std::span<Location> locations, Device& device);

  /// How many groups can be in the making at once.
  [[nodiscard]] int groups_at_once() const { return areas_; }
  /// Hands a complete group to the sinks.
  void deliver(int step);
  /// The stream on which the sinks will read this update's groups.
  void use_stream(Stream stream) { stream_ = stream; }

  /// Frees the memory if it is our own, and on a GPU.
  void release() noexcept;
  /// Allocates it again, if it was freed, and points the `locations` at it.
  void renew(std::span<Location> locations);

  [[nodiscard]] Footprint footprint() const;

 private:
  struct RankGroup {
    Sink* sink = nullptr;
    std::string name;      // "target rank 3"
    int first_number = 0;  // Of its rank's buffers.
    ConstMemory flat;
    std::vector<TensorGroup::Entry> entries;
  };

  void find_memory(std::span<Sink* const> sinks, std::int64_t area_bytes);

  Device& device_;
  Stream stream_ = nullptr;
  bool is_on_gpu_ = false;
  bool is_released_ = false;
  int areas_ = 2;
  Allocation memory_;                                ///< It has no owner if the sink has lent it.
  std::vector<std::vector<RankGroup>> rank_groups_;  ///< By step.
};

}  // namespace reshard
