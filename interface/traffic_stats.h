#pragma once

#include <cstdint>

namespace reshard {

/// What one process exchanges with others in an update. A bucket's bytes count once for each reader.
struct TrafficStats {
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  std::int64_t buckets_sent = 0;

  TrafficStats operator-(const TrafficStats& other) const {
    return {bytes_sent - other.bytes_sent, bytes_received - other.bytes_received, buckets_sent - other.buckets_sent};
  }
};

}  // namespace reshard
