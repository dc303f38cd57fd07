#include "support/reference_digest.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

namespace reshard::test {
namespace {

std::uint64_t scatter(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x ^= x >> 30;
  x *= 0xbf58476d1ce4e5b9;
  x ^= x >> 27;
  x *= 0x94d049bb133111eb;
  return x ^ x >> 31;
}

std::int64_t signed_half(std::uint64_t bits) { return static_cast<std::int64_t>((bits + 0x8000) % 0x10000) - 0x8000; }

std::vector<std::int64_t> small_keys() {
  std::vector<std::int64_t> keys;
  for (std::uint64_t index = 0; index < 4096; ++index) {
    std::uint64_t x = index;
    for (int round = 0; round < 3; ++round) {
      x = (x * 0x2c6d + 0x3a47) % 0x8000;
      x ^= x / 128;
    }
    keys.push_back(signed_half(2 * x + 1));
  }
  return keys;
}

/// The fp32 bits of a small float, by arithmetic.
std::uint32_t as_fp32(std::uint64_t bits, int exponent_bits, int mantissa_bits, bool has_infinity) {
  const std::uint32_t sign = bits >> (exponent_bits + mantissa_bits) == 0 ? 0 : 0x80000000;
  const int top = (1 << exponent_bits) - 1;
  const int exponent = static_cast<int>(bits >> mantissa_bits) & top;
  const int mantissa = static_cast<int>(bits) & ((1 << mantissa_bits) - 1);
  if (has_infinity && exponent == top) {
    return sign | (mantissa == 0 ? 0x7f800000 : 0x7fc00000 | mantissa << (23 - mantissa_bits));
  }
  if (!has_infinity && exponent == top && mantissa == (1 << mantissa_bits) - 1) return sign | 0x7fc00000;
  const auto units = static_cast<float>(mantissa + (exponent == 0 ? 0 : 1 << mantissa_bits));
  return sign | std::bit_cast<std::uint32_t>(std::ldexp(units, std::max(exponent, 1) - top / 2 - mantissa_bits));
}

std::uint32_t word_for(DType dtype, std::uint64_t bits) {
  if (dtype == DType::bf16) return static_cast<std::uint32_t>(bits * 0x10000);
  if (dtype == DType::f16) return as_fp32(bits, 5, 10, true);
  if (dtype == DType::f8_e5m2) return as_fp32(bits, 5, 2, true);
  if (dtype == DType::f8_e4m3) return as_fp32(bits, 4, 3, false);
  if (dtype == DType::f8_e8m0) {
    return bits == 255 ? 0x7fc00000 : std::bit_cast<std::uint32_t>(std::ldexp(1.0F, static_cast<int>(bits) - 127));
  }
  return static_cast<std::uint32_t>(bits + (bits >> 32) * 0x9e3779b1);
}

}  // namespace

std::uint64_t reference_key(const Tensor& tensor) {
  std::uint64_t key = scatter(tensor.name.size());
  for (const unsigned char byte : tensor.name) key = scatter(key + byte);
  for (const std::int64_t size : tensor.shape) key = scatter(key + size);
  return key;
}

Digest reference_digest(const Piece& piece, DType dtype, ConstMemory buffer) {
  static const std::vector<std::int64_t> small = small_keys();
  const std::uint64_t key = reference_key(piece.tensor);
  std::uint64_t high = 0;
  std::uint64_t low = 0;
  for_each_element(piece, [&](std::int64_t number, std::int64_t place) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &buffer[place * size_of(dtype)], size_of(dtype));
    const std::uint32_t word = word_for(dtype, bits);
    const std::int64_t lower = signed_half(word);
    const std::int64_t upper = signed_half(word >> 16 ^ 0x7fff);
    const std::uint64_t block = scatter(key + number / 1024);
    const std::int64_t at = number % 1024;
    high += (block >> 32 | 1) * (lower * small[at] + upper * small[1024 + at]);
    low += (block | 1) * (lower * small[2048 + at] + upper * small[3072 + at]);
  });
  return {static_cast<std::uint32_t>(high), static_cast<std::uint32_t>(low)};
}

Digest reference_digest(const Layout& layout, Version version, const std::optional<Names>& only) {
  std::map<std::string, Buffer> tensors;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    for (const Buffer& buffer : layout.buffers(rank)) {
      for (const Piece& piece : buffer.pieces) {
        if (only && std::ranges::count(*only, piece.tensor.name) == 0) continue;
        tensors.try_emplace(piece.tensor.name, Buffer::holding(piece.tensor, whole(piece.tensor.shape), buffer.dtype));
      }
    }
  }
  Digest sum;
  for (const auto& [name, buffer] : tensors) {
    Shards shards({buffer});
    shards.write_weights(version);
    const Digest digest = reference_digest(buffer.pieces.front(), buffer.dtype, shards.memory(0));
    sum = {sum.high + digest.high, sum.low + digest.low};
  }
  return sum;
}

}  // namespace reshard::test
