#include "interface/pass.h"

#include <tuple>

namespace reshard {

Wave wave_of(const Bucket& bucket, int processes) {
  const Path& path = bucket.full_path ? *bucket.full_path : bucket.path;
  return {bucket.task.step, bucket.round, (path.readers.front() - path.sender + processes) % processes,
          path.readers.size() > 1 ? &path : nullptr};
}

std::strong_ordering Wave::operator<=>(const Wave& other) const {
  const auto key = [](const Wave& wave) {
    return std::tuple(wave.step, wave.round, wave.distance, wave.path != nullptr);
  };
  const std::strong_ordering order = key(*this) <=> key(other);
  return std::is_neq(order) || path == nullptr ? order : *path <=> *other.path;
}

std::set<int> peers_of(const Pass& pass) {
  std::set<int> peers;
  for (const Bucket& bucket : pass.incoming) peers.insert(bucket.path.sender);
  for (const Bucket& bucket : pass.outgoing) peers.insert(bucket.path.readers.begin(), bucket.path.readers.end());
  return peers;
}

}  // namespace reshard
