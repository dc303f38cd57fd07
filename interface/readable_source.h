#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <reshard/source.h>

namespace reshard {

/// A source whose buffers are not in memory, but are read from files a range at a time.
class ReadableSource : public ShardSource {
 public:
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) final { return {}; }
  [[nodiscard]] const ReadableSource* readable() const final { return this; }

  /// Fills `into` from byte `offset` of the rank's `buffer`-th buffer. Called from several threads at once.
  virtual void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const = 0;
};

}  // namespace reshard
