#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <reshard/source.h>

namespace reshard {

struct Copy;

/// A source whose buffers are not in memory, but produced on demand a stretch at a time. If some of them are in memory
/// after all, acquire() lists every buffer, with no address for the others.
class ReadableSource : public ShardSource {
 public:
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override { return {}; }

  /// Fills `into` from byte `offset` of the rank's `buffer`-th buffer. Called from several threads at once.
  virtual void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const = 0;

  /// Runs a `copy` of several rows, with no cast and no gaps within a row, if that is cheaper than to read() across
  /// the gaps between them. Returns whether it did.
  [[nodiscard]] virtual bool read_rows(std::size_t /*buffer*/, const Copy& /*copy*/, std::byte* /*to*/) const {
    return false;
  }
};

}  // namespace reshard
