#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "interface/device.h"

namespace reshard {

/// Rows of elements of one tensor, with no gaps within a row. No alignment is needed.
struct ElementRows {
  DType dtype = DType::u8;
  const std::byte* first = nullptr;
  std::int64_t rows = 1;
  std::int64_t columns = 0;
  std::int64_t row_bytes = 0;  ///< From one row to the next.
};

/// The digest of `elements`, which lie at `place` in the tensor with `key`. Uses the best instructions that this CPU
/// has.
[[nodiscard]] Digest digest_of(const ElementRows& elements, std::uint64_t key, const Copy::Place& place);

/// What the digest of the bf16 that `copy` reads has gained, from the buffer as it was `before` to what it is `now`.
/// `changed` are in order, count elements from the buffer's start, and lie in the copy's rows or between them.
[[nodiscard]] Digest gain_of(const Copy& copy, const std::byte* now, const std::byte* before,
                             std::span<const std::uint32_t> changed, std::uint64_t key);

}  // namespace reshard
