#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "interface/copy.h"

namespace reshard {

/// Copies that run as one batch, in one step.
struct Task {
  int step = 0;
  std::vector<Copy> copies;
};

/// The processes between which some bytes travel.
struct Path {
  int sender = 0;
  std::vector<int> readers;  ///< Ascending, and without the sender.

  auto operator<=>(const Path&) const = default;
};

/// A fixed set of logical boxes for a set of readers. Its task packs or unpacks them.
struct Bucket {
  Task task;
  Path path;
  std::int64_t round = 0;  ///< Its number among the buckets of its step and path.
  std::int64_t bytes = 0;
  std::uint64_t id = 0;
  /// If readers pass it on, `path` is one hop of this. Each hop comes a round after the one before.
  std::optional<Path> full_path = {};
  /// Of one that is passed on: how many incoming buckets must be unpacked first. It is packed anew from there.
  std::size_t unpacked_first = 0;
  /// With deltas, of one that starts here: where all in it lies in its tensors. The pack then digests none of that.
  std::vector<Copy> contents = {};
};

/// The copies and buckets that move some of the tensors, in one process. Each process has the same list of passes,
/// and an update runs the same ones of them everywhere, one after another.
struct Pass {
  std::vector<Task> local;
  /// Every process sorts its buckets by wave, in one global order, which rules out deadlock: the first unfinished
  /// bucket in that order waits for no other.
  std::vector<Bucket> outgoing;
  std::vector<Bucket> incoming;
  int steps = 1;
  std::size_t first_partial = 0;  ///< The partial digests before this one are those of earlier passes.
  bool relays = false;            ///< It hands some incoming buckets on.
  /// It moves a transform's few inputs, which are not worth a link or a snapshot of their own.
  bool is_exchange = false;
};

/// Buckets that can travel at once, with no process sending more than one of them, or receiving more than one.
/// In each round, every sender starts with its next neighbour, so that no reader is everyone's first.
/// It is a step, a round, the distance from sender to reader, and the full path of a bucket with several readers, which
/// is a wave by itself.
using Wave = std::tuple<int, std::int64_t, int, const Path&>;

[[nodiscard]] inline Wave wave_of(const Bucket& bucket, int processes) {
  static const Path kNoPath;
  const Path& path = bucket.full_path ? *bucket.full_path : bucket.path;
  return {bucket.task.step, bucket.round, (path.readers.front() - path.sender + processes) % processes,
          path.readers.size() > 1 ? path : kNoPath};
}

/// The processes that it sends to or receives from.
[[nodiscard]] inline std::set<int> peers_of(const Pass& pass) {
  std::set<int> peers;
  for (const Bucket& bucket : pass.incoming) peers.insert(bucket.path.sender);
  for (const Bucket& bucket : pass.outgoing) peers.insert(bucket.path.readers.begin(), bucket.path.readers.end());
  return peers;
}

}  // namespace reshard
