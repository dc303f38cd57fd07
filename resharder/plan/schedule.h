// A Schedule is one process's part of the routes, as buckets and copy tables in the order in which they run.
#pragma once

#include <cstdint>
#include <vector>

#include "resharder/plan/digest_plan.h"
#include "resharder/plan/grouping.h"
#include "resharder/plan/local_ranks.h"
#include "resharder/plan/planner.h"
#include "resharder/plan/tasks.h"

namespace reshard {

constexpr std::int64_t kMinBucketBytes = kAlignment;
constexpr std::int64_t kMaxBucketBytes = std::int64_t{1} << 30;

/// Tensors that most updates leave out, where they are written in place.
struct FrozenTensors {
  std::vector<bool> in_source;  ///< By tensor.
  std::vector<bool> in_target;

  /// Of a member of a target's buffer.
  [[nodiscard]] bool contains(const BufferRow& row, int member) const {
    return row.label.delivery == Delivery::shards && in_target[row.tensors[member]];
  }
};

/// All that one process does in an update. It follows from the global layouts alone, so the two ends
/// of a path cannot disagree on the number of buckets or on what is in them.
struct Schedule {
  LocalRanks sources;
  LocalRanks targets;
  Steps steps;
  std::optional<FrozenTensors> frozen;
  std::vector<Pass> passes;               ///< One for the frozen tensors, if there are any, and one for the rest.
  std::optional<DigestPlan> digest_plan;  ///< If the copies are digested.
  bool is_subset = false;                 ///< It leaves some of the target's tensors as they are.
};

struct ScheduleOptions {
  std::int64_t bucket_bytes = 0;  ///< From kMinBucketBytes to kMaxBucketBytes.
  std::int64_t group_bytes = 0;
  bool digest = true;
  bool delta = false;  ///< It takes the digest.
  std::int64_t local_task_bytes = kCpuTaskBytes;
  Relays relays = Relays::anywhere;
  std::span<const std::string> frozen = {};  ///< The names of tensors. It takes the digest.
  bool is_exchange = false;                  ///< As in a Pass.
};

/// The schedule refers to the planner's layouts, and must not outlive them.
[[nodiscard]] Schedule make_schedule(const Planner& planner, int process, const ScheduleOptions& options);

/// The memory that its lists take.
[[nodiscard]] std::int64_t table_bytes(const Schedule& schedule);

}  // namespace reshard
