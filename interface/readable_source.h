#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <reshard/source.h>

namespace reshard {

struct Copy;
struct PlacedFormula;
struct PartialDigest;

/// A source whose buffers are not in memory, but produced on demand a stretch at a time. If some of them are in memory
/// after all, acquire() lists every buffer, with no address for the others.
class ReadableSource : public ShardSource {
 public:
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override { return {}; }

  /// Fills `into` from byte `offset` of the rank's `buffer`-th buffer. Called from several threads at once.
  virtual void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const = 0;

  /// Runs and digests a `copy` with no cast and no gaps within a row, if it can do that faster than by way of read().
  /// Returns whether it did.
  [[nodiscard]] virtual bool run(std::size_t /*buffer*/, const Copy& /*copy*/, std::byte* /*to*/, bool /*bypass_cache*/,
                                 std::span<PartialDigest> /*partials*/) const {
    return false;
  }

  /// For a buffer that the GPU is to work out in this update, and that cannot be read(): where on the GPU the formulas
  /// are whose results make it up, each row-major, end to end. Else null.
  [[nodiscard]] virtual const PlacedFormula* formulas_on_gpu(std::size_t /*buffer*/) const { return nullptr; }
};

}  // namespace reshard
