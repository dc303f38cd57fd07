#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

// The arithmetic of block FP8, for one element. All is constexpr, so that device code can call it.

namespace reshard::fp8 {

constexpr float kLargest = 448;

/// The biased fp32 exponent of e4m3's least normal number, 2^-6.
constexpr std::uint32_t kLeastExponent = 121;
/// How many more bits of fraction fp32 has.
constexpr std::uint32_t kDroppedBits = 20;

[[nodiscard]] constexpr float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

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

[[nodiscard]] constexpr float decode(std::uint8_t code) {
  const std::uint32_t bits = code & 0x7fU;
  if (bits == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude = bits < 8 ? static_cast<float>(bits) * 0x1p-9F
                                   : std::bit_cast<float>((bits << kDroppedBits) + ((kLeastExponent - 1) << 23));
  return code == bits ? magnitude : -magnitude;
}

}  // namespace reshard::fp8
