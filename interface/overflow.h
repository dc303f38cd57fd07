#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <reshard/box.h>
#include <reshard/dtype.h>
#include <reshard/error.h>

// A cast must not make a finite weight infinite. Values are the bits of an fp32, so that device code can use these.

namespace reshard {

/// The least magnitude that rounds to infinity in fp32, bf16 or fp16.
[[nodiscard]] constexpr std::uint32_t least_overflow(DType dtype) {
  return dtype == DType::f16 ? 0x477ff000 : dtype == DType::bf16 ? 0x7f7f8000 : 0x7f800000;
}

[[nodiscard]] constexpr bool stays_finite(std::uint32_t value, DType dtype = DType::f32) {
  return (value & 0x7fffffff) < least_overflow(dtype);
}

[[nodiscard]] constexpr bool overflows(std::uint32_t value, DType to) {
  return stays_finite(value) && !stays_finite(value, to);
}

/// An element of a copy's source that has overflowed.
struct Overflow {
  std::int32_t buffer = 0;
  std::int64_t offset = 0;  ///< In bytes.
  DType to = DType::f16;
};

/// A device's failure. It knows buffers only by number, so its caller has to name the tensor.
class OverflowError : public InputError {
 public:
  explicit OverflowError(const Overflow& overflow);

  Overflow where;
};

/// The error's text for the element of `tensor` at `index`.
[[nodiscard]] std::string describe_overflow(std::string_view tensor, const Shape& index, DType to);

}  // namespace reshard
