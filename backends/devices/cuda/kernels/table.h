#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "interface/copy.h"
#include "interface/digest.h"
#include "interface/formula.h"
#include "interface/overflow.h"

// What the host and the kernel agree on.
//
// A launch's copies are cut into units of 8 elements, or 16 of one byte, and the units are numbered on from copy to
// copy. Each block takes one tile of consecutive units, so its work is the same whatever the sizes of the copies.

namespace reshard::cuda {

/// As the GPU sees it.
using Address = std::uint64_t;

constexpr std::uint32_t kWarp = 32;
constexpr std::uint32_t kThreads = 256;
constexpr std::uint32_t kTileUnits = 8 * kThreads;
constexpr std::uint32_t kVectorBytes = 16;

/// As a buffer's number: the pinned memory through which the batch reaches host memory.
constexpr std::int32_t kPinned = -100;

/// A buffer that is made by formulas has the address of their list, plus this.
constexpr Address kMade = Address{1} << 63;
[[nodiscard]] constexpr bool is_made(Address address) { return address >= kMade; }

[[nodiscard]] constexpr std::uint32_t unit_elements(std::int64_t element_bytes) { return element_bytes == 1 ? 16 : 8; }

/// Divides numbers below 2^31 exactly, by a multiplication. A GPU takes twenty instructions for a division.
class Divisor {
 public:
  constexpr explicit Divisor(std::uint32_t divisor = 1)
      : shift_(31 + static_cast<std::uint32_t>(std::bit_width(divisor - 1))),
        factor_(static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) + divisor - 1) / divisor)) {}

  [[nodiscard]] constexpr std::uint32_t divide(std::uint32_t number) const {
    return static_cast<std::uint32_t>(std::uint64_t{number} * factor_ >> shift_);
  }

 private:
  std::uint32_t shift_;
  std::uint32_t factor_;
};

struct alignas(kVectorBytes) Entry {
  Copy copy;
  std::uint32_t first_unit = 0;
  std::uint32_t row_units = 0;
  Divisor per_row;              ///< By `row_units`.
  std::uint8_t from_bytes = 0;  ///< Of an element.
  std::uint8_t to_bytes = 0;
  bool in_vectors = false;  ///< Whether every unit is whole, unbroken and aligned, provided that the first is aligned.
};

/// Two 16-bit keys: first their low bytes, which are unsigned, and then their high bytes, which are signed.
using KeyPair = std::uint32_t;

/// digest::place_key, by sum and place.
struct alignas(kVectorBytes) PlaceKeys {
  KeyPair of_words[2][digest::kBlock];       ///< For the two halves of one place.
  KeyPair of_uppers[2][digest::kBlock / 2];  ///< For the upper halves of two.
};

/// An Overflow in one word that is never 0, so that any number of threads may store theirs in the same place.
[[nodiscard]] constexpr std::uint64_t pack(const Overflow& overflow) {
  static_assert(std::max({DType::f32, DType::bf16, DType::f16}) < DType{3});
  return static_cast<std::uint64_t>(overflow.offset) << 24 |
         static_cast<std::uint64_t>(overflow.buffer & 0x3fffff) << 2 | (static_cast<std::uint64_t>(overflow.to) + 1);
}

[[nodiscard]] constexpr Overflow unpack(std::uint64_t word) {
  return {static_cast<std::int32_t>(word >> 2 & 0x3fffff), static_cast<std::int64_t>(word >> 24),
          static_cast<DType>((word & 3) - 1)};
}

/// The kernel's argument.
struct Launch {
  Address entries = 0;
  Address tiles = 0;  ///< For each tile, the number of the entry that it starts in; and then that of the last entry.
  std::uint32_t units = 0;
  Address buffers = 0;  ///< An Address for each numbered buffer.
  Address bucket = 0;
  Address pinned = 0;
  Address partials = 0;
  Address place_keys = 0;
  Address overflow = 0;  ///< Of a word in pinned memory, for pack().

  [[nodiscard]] constexpr std::uint32_t blocks() const { return (units + kTileUnits - 1) / kTileUnits; }
};

/// One of the list of a computed buffer's formulas, with what a kernel needs to follow it. The lists lie end to end.
struct PlacedFormula {
  Formula formula;
  Address buffer = 0;  ///< Its input, or 0 if that is not on the GPU.
  Address workspace = 0;
  std::int64_t count = 0;          ///< Of the list.
  std::int64_t first_element = 0;  ///< How many elements the formulas before it in the list make.
  std::int64_t first_maximum = 0;  ///< How many maxima those before it in all lists have.
};

/// For the kernel that runs the entries of a launch whose sources are made. The one that copies leaves those out.
struct FormulaLaunch : Launch {};

/// For the kernel that finds maxima.
struct AmaxLaunch {
  Address formulas = 0;  ///< All lists.
  std::int64_t count = 0;
  Address workspace = 0;     ///< The one in pinned memory, where the maxima go.
  std::uint32_t maxima = 0;  ///< How many they have in all.

  [[nodiscard]] constexpr std::uint32_t blocks() const { return maxima; }
};

}  // namespace reshard::cuda
