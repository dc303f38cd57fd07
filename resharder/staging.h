#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <reshard/sink.h>

#include "interface/posix.h"
#include "resharder/emitter.h"

namespace reshard {

/// The memory in which groups are assembled, and their tables of contents.
class Staging final : public GroupReceiver {
 public:
  /// `sinks` are the schedule's target ranks, in order. Points the grouped buffers' `locations` at this memory.
  Staging(const Schedule& schedule, std::span<Sink* const> sinks, std::span<Location> locations);

  [[nodiscard]] int groups_at_once() const override { return areas_; }
  void deliver(int step) override;

  [[nodiscard]] std::int64_t bytes() const { return std::ssize(memory_); }

 private:
  struct Parcel {
    Sink* sink = nullptr;
    std::string name;  // "target rank 3"
    ConstMemory flat;
    std::vector<TensorGroup::Entry> entries;
  };

  int areas_ = 1;
  Memory memory_;
  std::shared_ptr<const Mapping> own_;        ///< Null if the sink has lent the memory.
  std::vector<std::vector<Parcel>> parcels_;  ///< By step.
};

}  // namespace reshard
