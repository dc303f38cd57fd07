#pragma once

#include <bit>
#include <cstdint>

#include "interface/digest.h"

// IEEE half precision, for CPUs that have no instructions for it.

namespace reshard {

[[nodiscard]] inline float half_to_float(std::uint16_t half) { return std::bit_cast<float>(digest::widen_half(half)); }

/// Rounds to nearest even.
[[nodiscard]] inline std::uint16_t float_to_half(float value) {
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

}  // namespace reshard
