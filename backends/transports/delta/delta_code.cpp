#include "backends/transports/delta/delta_code.h"

#include <cstring>

namespace reshard {
namespace {

constexpr std::size_t kMore = 0x80;
constexpr int kMaxGapDigits = 5;

}  // namespace

// Gaps of one byte and of two come in no order, so neither function has a branch between them.

ConstMemory encode_changes(ConstMemory bucket, Units changed, Memory room) {
  std::byte* end = room.data();
  std::size_t next = 0;  // The unit after the last that changed.
  for (const std::size_t unit : changed) {
    std::size_t gap = unit - next;
    for (; gap >= kMore * kMore; gap >>= 7) *end++ = static_cast<std::byte>(gap | kMore);
    const std::size_t is_long = gap >= kMore ? 1 : 0;
    end[0] = static_cast<std::byte>(gap | is_long << 7);
    end[1] = static_cast<std::byte>(gap >> 7);
    std::memcpy(end + 1 + is_long, &bucket[unit * kUnitBytes], kUnitBytes);
    end += 1 + is_long + kUnitBytes;
    next = unit + 1;
  }
  return {room.data(), end};
}

bool apply_changes(ConstMemory code, Memory bucket) {
  const auto byte_at = [&](std::size_t at) { return std::to_integer<std::size_t>(code[at]); };
  std::size_t unit = 0;
  for (std::size_t at = 0; at < code.size(); at += kUnitBytes, ++unit) {
    int digits = 0;
    for (; code.size() - at > kUnitBytes && (byte_at(at) & byte_at(at + 1) & kMore) != 0; ++digits) {
      if (digits + 2 == kMaxGapDigits) return false;
      unit += (byte_at(at++) & ~kMore) << 7 * digits;
    }
    if (code.size() - at <= kUnitBytes) return false;
    const std::size_t is_long = byte_at(at) >> 7;
    unit += ((byte_at(at) & ~kMore) | is_long * byte_at(at + 1) << 7) << 7 * digits;
    at += 1 + is_long;
    if (code.size() - at < kUnitBytes || unit >= bucket.size() / kUnitBytes) return false;
    std::memcpy(&bucket[unit * kUnitBytes], &code[at], kUnitBytes);
  }
  return true;
}

}  // namespace reshard
