#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <reshard/sink.h>

// The reference for every update. It goes element by element, and uses none of the library's geometry.

namespace reshard::test {

using Bytes = std::vector<std::byte>;
using Names = std::vector<std::string>;

/// Later versions differ from this one in about one element of a hundred.
constexpr Version kNearlySettled = 1 << 20;

/// Calls `visit` with each element's row-major number in its tensor, and its place in the buffer.
void for_each_element(const Piece& piece, const std::function<void(std::int64_t, std::int64_t)>& visit);

/// One rank's memory. Each buffer lies between guard bytes, and all that is not a weight is noise.
///
/// A weight's value follows from its tensor, position and version, and is exact in F32, BF16 and F16.
class Shards {
 public:
  explicit Shards(std::vector<Buffer> buffers);

  [[nodiscard]] const std::vector<Buffer>& buffers() const { return buffers_; }
  [[nodiscard]] Memory memory(std::size_t buffer);
  [[nodiscard]] std::vector<Memory> memory();

  /// Moves every buffer to a new address, `skew` bytes past an aligned one, and fills it with noise.
  void scramble(std::size_t skew = 0);
  void write_weights(Version version);
  /// Overwrites with noise whatever no piece names.
  void poison_padding();

  [[nodiscard]] bool untouched() const;
  /// The first byte that is not as an update to `version` should leave it; empty if there is none.
  [[nodiscard]] std::string fault(Version version, const std::optional<Names>& only = {}) const;

  /// Compares the guard bytes too.
  [[nodiscard]] bool same_bytes(const Shards& other) const { return guarded_ == other.guarded_; }

 private:
  std::vector<Buffer> buffers_;
  std::vector<Bytes> guarded_;
  std::size_t guard_ = 64;
};

/// XXH64 with seed 0, in hexadecimal, as the recordings have it.
[[nodiscard]] std::string hash_of(ConstMemory bytes);

}  // namespace reshard::test
