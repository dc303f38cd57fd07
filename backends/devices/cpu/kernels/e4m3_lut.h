#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "interface/support/small_floats.h"

namespace reshard {

/// Gives the codes of bf16 values times one multiplier, with no multiplication:
///
///     code = (magnitude + base + offsets[the upper 4 of its 7 bits of fraction]) >> 4
///
/// That is exact wherever it gives kLeastCode or more, since doubling a value adds 8 to a normal code, and at most one
/// step of e4m3 lies among the 8 values that share an offset. The sum is of signed 16-bit numbers.
struct E4m3Lut {
  static constexpr int kLeastCode = 8;

  const std::uint8_t* offsets;
  int base;

  /// For a multiplier that it does not know, it gives only codes below kLeastCode.
  [[nodiscard]] static E4m3Lut of(float multiplier);
};

/// The offsets for multipliers in [1, 2). Those of blocks have only 128 fractions, as their largest values do, and no
/// two of them agree in their upper 8 bits.
class E4m3Luts {
 public:
  static constexpr std::uint32_t kFraction = 0x7fffff;

  struct alignas(16) Entry {
    std::array<std::uint8_t, 16> offsets{};
    std::uint32_t fraction = ~0U;
  };

  /// What an entry's offsets are counted from, for values in [1, 2).
  static constexpr int kBase = 16 * fp8::encode(1) - 0x3f80;

  constexpr E4m3Luts() {
    for (std::uint16_t largest = kOne; largest < kOne + 128; ++largest) {
      const std::uint32_t fraction = std::bit_cast<std::uint32_t>(fp8::multiplier(fp8::from_bf16(largest))) & kFraction;
      Entry& entry = entries_[fraction >> kUnusedBits];
      entry.fraction = fraction;
      for (int index = 0; index < 16; ++index) {
        entry.offsets[index] = offset_of(kOne + 8 * index, std::bit_cast<float>(kOne << 16 | fraction));
      }
    }
  }

  [[nodiscard]] constexpr const Entry& nearest(std::uint32_t fraction) const {
    return entries_[fraction >> kUnusedBits];
  }

 private:
  static constexpr std::uint16_t kOne = 0x3f80;
  static constexpr int kUnusedBits = 15;

  /// It takes the last of 8 values to the top of the first one's code, and one further for each that has the next code.
  static constexpr std::uint8_t offset_of(int first, float multiplier) {
    const auto code_of = [&](int bits) {
      return fp8::encode(fp8::from_bf16(static_cast<std::uint16_t>(bits)) * multiplier);
    };
    const int least = code_of(first);
    int sum = 16 * least + 15;
    for (int bits = first + 1; bits < first + 8; ++bits) sum += code_of(bits) - least;
    return static_cast<std::uint8_t>(sum - (first + 7) - kBase);
  }

  std::array<Entry, 256> entries_{};
};

inline E4m3Lut E4m3Lut::of(float multiplier) {
  static constexpr E4m3Luts kAll;
  constexpr int kMostExponent = 118;  // Above it, a subnormal bf16 might have a normal code.
  const auto bits = std::bit_cast<std::uint32_t>(multiplier);
  const int exponent = static_cast<int>(bits >> 23) - 127;
  const E4m3Luts::Entry& entry = kAll.nearest(bits & E4m3Luts::kFraction);
  const bool is_known = entry.fraction == (bits & E4m3Luts::kFraction) && exponent <= kMostExponent;
  return {entry.offsets.data(), is_known ? E4m3Luts::kBase + 128 * exponent : -0x8000};
}

}  // namespace reshard
