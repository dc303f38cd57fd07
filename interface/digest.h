#pragma once

#include <cstdint>

#include <reshard/digest.h>
#include <reshard/dtype.h>

#include "interface/support/small_floats.h"

// A digest is a sum with one term for each element, so the digests of a model's shards add up to the model's.
// Users store digests: nothing here may change the value of one. All is constexpr, so that device code can call it.

namespace reshard {

struct Tensor;

// The halves of a digest are two separate sums, modulo 2^32.

constexpr Digest& operator+=(Digest& sum, Digest term) { return sum = {sum.high + term.high, sum.low + term.low}; }
constexpr Digest& operator-=(Digest& sum, Digest term) { return sum = {sum.high - term.high, sum.low - term.low}; }
[[nodiscard]] constexpr Digest operator*(Digest a, Digest b) { return {a.high * b.high, a.low * b.low}; }

namespace digest {

/// A tensor's elements are numbered row-major, and taken in blocks of this many. An element's key is its block's
/// multiplier times a 16-bit key for its place in the block, so a vector unit needs one multiplication a lane.
constexpr std::int64_t kBlock = 1024;

/// Flipped in the upper half of each word, so that the value which adds nothing is a NaN, and not zero.
constexpr std::uint16_t kFlipped = 0x7fff;

/// Scatters 64 bits, one to one. The constants are SplitMix64's.
[[nodiscard]] constexpr std::uint64_t mix(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/// Two odd numbers, so that multiplying by them loses nothing.
[[nodiscard]] constexpr Digest multiplier(std::uint64_t key, std::int64_t index) {
  const std::uint64_t bits = mix(key + static_cast<std::uint64_t>(index));
  return {static_cast<std::uint32_t>(bits >> 32) | 1, static_cast<std::uint32_t>(bits) | 1};
}

/// From its name and shape.
[[nodiscard]] std::uint64_t key_of(const Tensor& tensor);

enum class Sum : std::uint8_t { high, low };
enum class Half : std::uint8_t { lower, upper };

/// The key of one half of the word at `place` in a block, in one of the two sums. All are odd, and no two are equal.
[[nodiscard]] constexpr std::int16_t place_key(Sum sum, Half half, std::int64_t place) {
  constexpr std::uint32_t kMask = 0x7fff;
  auto bits = static_cast<std::uint32_t>((2 * static_cast<int>(sum) + static_cast<int>(half)) * kBlock + place);
  for (int round = 0; round < 3; ++round) {
    bits = (bits * 0x2c6d + 0x3a47) & kMask;
    bits ^= bits >> 7;
  }
  return static_cast<std::int16_t>(2 * bits + 1);
}

/// What `word` at `place` adds to its block's sum.
[[nodiscard]] constexpr Digest term_in_block(std::uint32_t word, std::int64_t place) {
  const std::int32_t lower = static_cast<std::int16_t>(word);
  const std::int32_t upper = static_cast<std::int16_t>(word >> 16 ^ kFlipped);
  const auto term = [&](Sum sum) {
    return static_cast<std::uint32_t>(lower * place_key(sum, Half::lower, place)) +
           static_cast<std::uint32_t>(upper * place_key(sum, Half::upper, place));
  };
  return {term(Sum::high), term(Sum::low)};
}

/// What `word` adds at `position` of the tensor with `key`.
[[nodiscard]] constexpr Digest term(std::uint64_t key, std::int64_t position, std::uint32_t word) {
  return multiplier(key, position / kBlock) * term_in_block(word, position % kBlock);
}

/// The word that stands for an element, from its `bits` extended with zeros: for a float of up to 32 bits, its value
/// as fp32; for any other type, its bits, with the upper 32 folded in.
[[nodiscard]] constexpr std::uint32_t word_of(DType dtype, std::uint64_t bits) {
  return fp32_bits(dtype, static_cast<std::uint32_t>(bits)) + static_cast<std::uint32_t>(bits >> 32) * 0x9e3779b1;
}

}  // namespace digest
}  // namespace reshard
