#pragma once

#include <cstddef>
#include <cstdint>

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

}  // namespace reshard
