#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <reshard/digest.h>

namespace reshard {

/// One update, as one process saw it.
struct Report {
  std::chrono::duration<double> prepare{};  ///< Until every process's sources had settled.
  std::chrono::duration<double> stream{};   ///< Until every byte had landed everywhere.
  std::chrono::duration<double> commit{};
  /// The longest that a sink of any process was kept from serving, from its begin() to the end of its commit().
  /// A StagedSink does not count.
  std::chrono::duration<double> pause{};
  int slowest_process = 0;              ///< The one that the others waited for.
  std::chrono::duration<double> lag{};  ///< The longest that another waited for it.
  std::int64_t bytes_sent = 0;          ///< To other processes. A bucket counts once for each reader.
  std::int64_t bytes_received = 0;
  std::int64_t buckets_sent = 0;
  int threads = 1;
  std::int64_t working_bytes = 0;  ///< The connection's own host memory: buckets, groups and copy tables.
  std::int64_t device_bytes = 0;   ///< Likewise on the GPU, without what NCCL allocates.
  /// Of the tensors that were updated, in the target's types. There is none without Options::digest, or if the target's
  /// pieces of a tensor overlap so that no choice among them has each element once.
  std::optional<Digest> digest = {};

  /// The figures by name, such as "stream_seconds" and "bytes_sent", for a metrics logger.
  [[nodiscard]] std::map<std::string, double> metrics() const;
};

}  // namespace reshard
