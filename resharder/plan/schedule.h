#pragma once

#include <cstdint>
#include <vector>

#include "resharder/plan/digest_plan.h"
#include "resharder/plan/grouping.h"
#include "resharder/plan/local_ranks.h"
#include "resharder/plan/planner.h"
#include "resharder/plan/relay.h"
#include "resharder/plan/tasks.h"

namespace reshard {

constexpr std::int64_t kMinBucketBytes = kAlignment;
constexpr std::int64_t kMaxBucketBytes = std::int64_t{1} << 30;

/// A fixed set of logical boxes for a set of readers. Its task packs or unpacks them.
struct Bucket {
  Task task;
  Path path;
  std::int64_t round = 0;  ///< Its number among the buckets of its step and path. Frozen ones are below zero.
  std::int64_t bytes = 0;
  std::uint64_t id = 0;
  /// If readers pass it on, `path` is one hop of this. Each hop comes a round after the one before.
  std::optional<Path> full_path = {};
  /// Of one that is passed on: how many incoming buckets must be unpacked first. It is packed anew from there.
  std::size_t unpacked_first = 0;
  /// With deltas, of one that starts here: where all in it lies in its tensors. The pack then digests none of that.
  std::vector<Copy> contents = {};
};

/// Buckets that can travel at once, with no process sending more than one of them, or receiving more than one.
/// In each round, every sender starts with its next neighbour, so that no reader is everyone's first.
struct Wave {
  int step = 0;
  std::int64_t round = 0;
  int distance = 0;
  const Path* path = nullptr;  ///< A bucket with several readers is a wave by itself. This is then its full path.

  [[nodiscard]] std::strong_ordering operator<=>(const Wave& other) const;
};

[[nodiscard]] Wave wave_of(const Bucket& bucket, int processes);

/// Tensors that most updates leave out. What writes them in place comes first in each of a schedule's lists.
struct Frozen {
  std::vector<bool> in_source;  ///< By tensor. Both are empty if there are none.
  std::vector<bool> in_target;
  std::size_t local = 0;  ///< How many tasks that is, and buckets.
  std::size_t outgoing = 0;
  std::size_t incoming = 0;
};

/// All that one process does in an update. It follows from the global layouts alone, so the two ends
/// of a path cannot disagree on the number of buckets or on what is in them.
struct Schedule {
  LocalRanks sources;
  LocalRanks targets;
  Steps steps;
  std::vector<Task> local;
  /// Every process sorts its buckets by wave, in one global order, which rules out deadlock: the first unfinished
  /// bucket in that order waits for no other.
  std::vector<Bucket> outgoing;
  std::vector<Bucket> incoming;
  bool relays = false;                    ///< It passes some incoming buckets on.
  std::optional<DigestPlan> digest_plan;  ///< If the copies are digested.
  bool is_subset = false;                 ///< It leaves some of the target's tensors as they are.
  Frozen frozen;

  /// Of a member of the target's `row`-th buffer.
  [[nodiscard]] bool is_frozen(int row, int member) const;
};

struct ScheduleOptions {
  std::int64_t bucket_bytes = 0;  ///< From kMinBucketBytes to kMaxBucketBytes.
  std::int64_t group_bytes = 0;
  bool digest = true;
  bool delta = false;  ///< It takes the digest.
  std::int64_t local_task_bytes = kCpuTaskBytes;
  Relays relays = Relays::anywhere;
  std::span<const std::string> frozen = {};  ///< The names of tensors. It takes the digest.
};

/// The schedule refers to the planner's layouts, and must not outlive them.
[[nodiscard]] Schedule make_schedule(const Planner& planner, int process, const ScheduleOptions& options);

/// The processes that it sends to or receives from, in order.
[[nodiscard]] std::vector<int> peers_of(const Schedule& schedule);

/// The memory that its lists take.
[[nodiscard]] std::int64_t table_bytes(const Schedule& schedule);

}  // namespace reshard
