#include "resharder/delta_code.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace reshard {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::size_t kUnit = 2;
constexpr std::size_t kUnitsAtOnce = 32;  // A cache line.
constexpr std::size_t kMore = 0x80;
constexpr int kMaxGapDigits = 5;

/// A bit for each of the units that differ.
std::uint32_t changed_units(const std::byte* now, const std::byte* before) {
  constexpr std::uint64_t kLowBits = 0x7fff7fff7fff7fff;
  constexpr std::uint64_t kGather = 0x0001000200040008;  // Moves the four top bits next to one another.
  std::uint32_t changed = 0;
#pragma GCC unroll 8
  for (std::size_t unit = 0; unit < kUnitsAtOnce; unit += 4) {
    std::uint64_t a = 0;
    std::uint64_t b = 0;
    std::memcpy(&a, now + unit * kUnit, sizeof(a));
    std::memcpy(&b, before + unit * kUnit, sizeof(b));
    const std::uint64_t tops = ((((a ^ b) & kLowBits) + kLowBits) | (a ^ b)) & ~kLowBits;
    changed |= static_cast<std::uint32_t>((tops >> 15) * kGather >> 48 & 0xf) << unit;
  }
  return changed;
}

}  // namespace

std::optional<std::size_t> encode_changes(ConstMemory bucket, Memory snapshot, Memory code) {
  constexpr std::size_t kAhead = 2048;
  std::size_t length = 0;
  std::size_t next = 0;  // The unit after the last that changed.
  for (std::size_t line = 0; line < bucket.size(); line += kUnitsAtOnce * kUnit) {
    __builtin_prefetch(&snapshot[std::min(line + kAhead, bucket.size() - 1)]);
    for (std::uint32_t changed = changed_units(&bucket[line], &snapshot[line]); changed != 0; changed &= changed - 1) {
      if (length + kMaxGapDigits + kUnit >= bucket.size()) {
        std::memcpy(&snapshot[line], &bucket[line], bucket.size() - line);
        return std::nullopt;
      }
      const std::size_t unit = line / kUnit + std::countr_zero(changed);
      std::size_t gap = unit - next;
      for (; gap >= kMore; gap >>= 7) code[length++] = static_cast<std::byte>(gap | kMore);
      code[length++] = static_cast<std::byte>(gap);
      std::memcpy(&code[length], &bucket[unit * kUnit], kUnit);
      std::memcpy(&snapshot[unit * kUnit], &bucket[unit * kUnit], kUnit);
      length += kUnit;
      next = unit + 1;
    }
  }
  return length;
}

bool apply_changes(ConstMemory code, Memory bucket) {
  std::size_t unit = 0;
  for (std::size_t at = 0; at < code.size(); at += kUnit, ++unit) {
    for (std::size_t shift = 0, byte = kMore; byte >= kMore; shift += 7) {
      if (at == code.size() || shift == std::size_t{7} * kMaxGapDigits) return false;
      byte = std::to_integer<std::size_t>(code[at++]);
      unit += (byte & ~kMore) << shift;
    }
    if (code.size() - at < kUnit || unit >= bucket.size() / kUnit) return false;
    std::memcpy(&bucket[unit * kUnit], &code[at], kUnit);
  }
  return true;
}

}  // namespace reshard
