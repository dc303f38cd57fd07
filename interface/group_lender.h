#pragma once

#include <cstdint>

#include <reshard/sink.h>

namespace reshard {

/// A sink that may want its groups assembled in memory of its own, such as memory that it shares with an engine.
class GroupLender {
 public:
  virtual ~GroupLender() = default;

  /// Returns `bytes` that start on a multiple of 64 and outlast the connection, or nothing. Every group then starts
  /// there. It is asked when connecting, and only if the process has no other sink.
  [[nodiscard]] virtual Memory lend_for_groups(std::int64_t bytes) = 0;
};

}  // namespace reshard
