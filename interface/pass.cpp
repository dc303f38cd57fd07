#include "interface/pass.h"

namespace reshard {

Wave wave_of(const Bucket& bucket, int processes) {
  static const Path kNoPath;
  const Path& path = bucket.full_path ? *bucket.full_path : bucket.path;
  return {bucket.task.step, bucket.round, (path.readers.front() - path.sender + processes) % processes,
          path.readers.size() > 1 ? path : kNoPath};
}

std::set<int> peers_of(const Pass& pass) {
  std::set<int> peers;
  for (const Bucket& bucket : pass.incoming) peers.insert(bucket.path.sender);
  for (const Bucket& bucket : pass.outgoing) peers.insert(bucket.path.readers.begin(), bucket.path.readers.end());
  return peers;
}

}  // namespace reshard
