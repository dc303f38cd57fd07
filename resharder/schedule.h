#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "interface/device.h"
#include "resharder/grouping.h"
#include "resharder/planner.h"

namespace reshard {

constexpr std::int64_t kMinBucketBytes = kAlignment;
constexpr std::int64_t kMaxBucketBytes = std::int64_t{1} << 30;

/// Copies that run as one batch, in one step.
struct Task {
  int step = 0;
  std::vector<Copy> copies;
};

/// A fixed set of logical boxes for a set of readers. Its task packs or unpacks them.
struct Bucket {
  Task task;
  Path path;
  std::int64_t round = 0;  ///< Its number among the buckets of its step and path.
  std::int64_t bytes = 0;
  std::uint64_t id = 0;
};

/// The ranks of one side that a process hosts, and the numbers that copies know their buffers by.
class LocalRanks {
 public:
  struct Rank {
    std::int32_t first_number = 0;
    std::vector<Holding> holdings;
  };

  LocalRanks() = default;
  LocalRanks(const Layout& layout, std::span<const int> process_of_rank, int process, std::int32_t first_number);

  [[nodiscard]] const std::map<int, Rank>& ranks() const { return ranks_; }
  [[nodiscard]] std::int32_t end_number() const { return end_number_; }

  /// The place of the layout's `row`-th buffer among `rank`'s holdings, if it holds that.
  [[nodiscard]] static std::optional<std::size_t> find(const Rank& rank, int row);
  [[nodiscard]] std::int32_t number(int rank, int row) const;

 private:
  std::map<int, Rank> ranks_;
  std::int32_t end_number_ = 0;
};

/// All that one process does in an update. It follows from the global layouts alone, so the two ends
/// of a path cannot disagree on the number of buckets or on what is in them.
struct Schedule {
  LocalRanks sources;
  LocalRanks targets;
  Steps steps;
  std::vector<Task> local;
  /// Every process sorts its buckets by one global order, which rules out deadlock: the first unfinished
  /// bucket in that order waits for no other.
  std::vector<Bucket> outgoing;
  std::vector<Bucket> incoming;
};

struct ScheduleSizes {
  std::int64_t bucket_bytes = 0;  ///< From kMinBucketBytes to kMaxBucketBytes.
  std::int64_t group_bytes = 0;
};

/// The schedule refers to the planner's layouts, and must not outlive them.
[[nodiscard]] Schedule make_schedule(const Planner& planner, int process, const ScheduleSizes& sizes);

/// The memory that its lists take.
[[nodiscard]] std::int64_t table_bytes(const Schedule& schedule);

}  // namespace reshard
