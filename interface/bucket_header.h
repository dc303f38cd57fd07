#pragma once

#include <cstdint>

#include <reshard/source.h>

#include "interface/transport.h"

namespace reshard {

/// Precedes each bucket's bytes.
struct alignas(kHeaderBytes) BucketHeader {
  enum class Encoding : std::uint64_t {
    plain,
    withheld,  ///< The sender has failed. It goes through the motions so that nobody waits for it.
    base,      ///< Plain, and kept by both ends for the next update's changes.
    changes,   ///< As in backends/transports/delta/delta_code.h.
  };

  std::uint64_t epoch = 0;  ///< Names the connection.
  Version version = 0;
  std::uint64_t id = 0;
  std::int64_t bytes = 0;
  Encoding encoding = Encoding::plain;
  std::uint64_t coded_bytes = 0;  ///< What follows in place of `bytes`, unless it is plain or withheld.
};

static_assert(sizeof(BucketHeader) == kHeaderBytes);

}  // namespace reshard
