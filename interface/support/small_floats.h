#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include <reshard/dtype.h>

// These functions convert one value between fp32 and the floats of 16 and 8 bits. All are constexpr, so that device
// code can call them.

namespace reshard {

/// The fp32 bits of a float's `magnitude`, which has `mantissa` bits after the point and an exponent with `bias`.
[[nodiscard]] constexpr std::uint32_t widen_finite(std::uint32_t magnitude, int mantissa, std::uint32_t bias) {
  if (magnitude == 0) return 0;
  std::uint32_t rebias = 127 - bias;
  for (; magnitude >> mantissa == 0; magnitude <<= 1) --rebias;
  return (magnitude << (23 - mantissa)) + (rebias << 23);
}

/// A NaN keeps its payload and becomes quiet, as in a CPU's conversion.
[[nodiscard]] constexpr std::uint32_t widen_half(std::uint32_t half) {
  const std::uint32_t magnitude = half & 0x7fff;
  const std::uint32_t not_finite = (magnitude == 0x7c00 ? 0x7f800000 : 0x7fc00000) | magnitude << 13;
  return (half & 0x8000) << 16 | (magnitude >= 0x7c00 ? not_finite : widen_finite(magnitude, 10, 15));
}

/// The fp32 bits with the value of a float of 16 or 8 bits. The `bits` of any other type stay as they are.
[[nodiscard]] constexpr std::uint32_t fp32_bits(DType dtype, std::uint32_t bits) {
  switch (dtype) {
    case DType::bf16:
      return bits << 16;
    case DType::f16:
      return widen_half(bits);
    case DType::f8_e5m2:
      return widen_half(bits << 8);
    case DType::f8_e4m3:
      return (bits & 0x80) << 24 | ((bits & 0x7f) == 0x7f ? 0x7fc00000 : widen_finite(bits & 0x7f, 3, 7));
    case DType::f8_e8m0:
      return bits == 0xff ? 0x7fc00000 : bits == 0 ? 0x00400000 : bits << 23;
    default:
      return bits;
  }
}

[[nodiscard]] constexpr float to_float(DType dtype, std::uint32_t bits) {
  return std::bit_cast<float>(fp32_bits(dtype, bits));
}

/// Rounds to nearest even.
[[nodiscard]] constexpr std::uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const auto round_off = [](std::uint32_t number, std::uint32_t places) {
    return (number + (1U << (places - 1)) - 1 + (number >> places & 1)) >> places;
  };
  std::uint32_t half = 0;
  if (magnitude > 0x7f800000U) {
    half = 0x7e00;
  } else if (magnitude >= std::bit_cast<std::uint32_t>(0x1p16F)) {
    half = 0x7c00;
  } else if (magnitude >= std::bit_cast<std::uint32_t>(0x1p-14F)) {
    half = round_off(magnitude - ((127U - 15) << 23), 13);
  } else if (magnitude >= std::bit_cast<std::uint32_t>(0x1p-25F)) {
    half = round_off((magnitude & 0x7fffffU) | 0x800000U, 126 - (magnitude >> 23));
  }
  return static_cast<std::uint16_t>((bits >> 16 & 0x8000U) | half);
}

namespace fp8 {

constexpr float kLargest = 448;

/// The biased fp32 exponent of e4m3's least normal number, 2^-6.
constexpr std::uint32_t kLeastExponent = 121;
/// How many more bits of fraction fp32 has.
constexpr std::uint32_t kDroppedBits = 20;

[[nodiscard]] constexpr float from_bf16(std::uint16_t bits) { return to_float(DType::bf16, bits); }

/// What a block's elements are multiplied by, if the largest magnitude among them is `largest`. Its scale is the
/// inverse. A block so small that this would overflow is rounded to zeros.
[[nodiscard]] constexpr float multiplier(float largest) {
  if (largest == 0) return 1;
  const float exact = kLargest / largest;
  return exact > std::numeric_limits<float>::max() ? 1 : exact;
}

/// The same, rounded down to a power of two that has a normal inverse.
[[nodiscard]] constexpr float power_of_two_multiplier(float largest) {
  if (largest == 0) return 1;
  constexpr std::uint32_t kExponent = 0x7f800000;
  return std::min(0x1p126F, std::bit_cast<float>(std::bit_cast<std::uint32_t>(kLargest / largest) & kExponent));
}

/// Clamps to the largest value, and rounds to nearest even. `value` is not a NaN.
[[nodiscard]] constexpr std::uint8_t encode(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  // The constants are copied, since device code cannot refer to them.
  const float magnitude = std::min(std::bit_cast<float>(bits & 0x7fffffff), float{kLargest});
  const std::uint32_t exponent = std::max(std::bit_cast<std::uint32_t>(magnitude) >> 23, std::uint32_t{kLeastExponent});
  // The last bit of this number is worth one step of e4m3, so adding to it rounds, and counts the steps.
  const float coarse = std::bit_cast<float>((exponent + kDroppedBits) << 23);
  const std::uint32_t steps = std::bit_cast<std::uint32_t>(coarse + magnitude) & 0xff;
  return static_cast<std::uint8_t>((bits >> 24 & 0x80) | (((exponent - kLeastExponent) << 3) + steps));
}

[[nodiscard]] constexpr float decode(std::uint8_t code) { return to_float(DType::f8_e4m3, code); }

}  // namespace fp8
}  // namespace reshard
