#pragma once

#include <cstddef>
#include <span>

#include <reshard/dtype.h>

// These read stored elements as numbers.

namespace reshard {

/// Whether decode() can give one double for two different values. A complex number gives its modulus.
[[nodiscard]] constexpr bool is_wider_than_double(DType dtype) {
  return dtype == DType::i64 || dtype == DType::u64 || dtype == DType::c64;
}

/// Reads `values.size()` elements from `bytes`, which need no alignment.
void decode(DType dtype, const std::byte* bytes, std::span<double> values);
[[nodiscard]] double value_at(DType dtype, const std::byte* bytes);

/// Whether `narrow` is what a cast of `wide` to `dtype`, which is bf16 or f16, would give.
[[nodiscard]] bool is_cast_of(std::span<const double> wide, std::span<const double> narrow, DType dtype);

}  // namespace reshard
