#include "backends/devices/cpu/kernels/differences.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/devices/cpu/kernels/differences.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "backends/devices/cpu/kernels/casts-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::size_t kWordUnits = 64;
constexpr std::size_t kStretchWords = 16;
constexpr std::size_t kStretchUnits = kStretchWords * kWordUnits;
constexpr std::size_t kStretchBytes = kStretchUnits * kUnitBytes;

/// A bit for each unit of a stretch that is the same in both. Storing a mask may touch the word after it.
using Matches = std::array<std::uint64_t, kStretchWords + 1>;

HWY_INLINE void match(const std::byte* a, const std::byte* b, const std::byte* later, Matches& matches) {
  const ShortTag units;
  const ByteTag bytes;
  const auto same_at = [&](std::size_t at) HWY_ATTR {
    return hn::BitCast(bytes, hn::VecFromMask(units, hn::Eq(load(units, a + at), load(units, b + at))));
  };
  for (std::size_t lines = 0; lines < kStretchBytes; lines += 2 * kLine) {
    __builtin_prefetch(later + lines);
    __builtin_prefetch(later + lines + kLine);
    for (std::size_t at = lines; at < lines + 2 * kLine; at += 2 * hn::Lanes(bytes)) {
      // With AVX2, a mask of wider lanes would take an instruction that is very slow on AMD's older cores.
      const Bytes same = hn::ConcatEven(bytes, same_at(at + hn::Lanes(bytes)), same_at(at));
      hn::StoreMaskBits(bytes, hn::MaskFromVec(same),
                        reinterpret_cast<std::uint8_t*>(matches.data()) + at / kUnitBytes / 8);
    }
  }
}

/// Writes four numbers at a time and keeps those that are real, as a branch for each could not be predicted.
HWY_INLINE std::uint32_t* list(std::uint64_t bits, std::uint32_t first, std::uint32_t* units) {
  std::uint32_t* const end = units + std::popcount(bits);
  do {
    for (int turn = 0; turn < 4; ++turn, bits &= bits - 1) *units++ = first + std::countr_zero(bits);
  } while (bits != 0);
  return end;
}

}  // namespace

/// Returns how many there are, or some number that is more than `room` holds.
std::size_t list_differences(ConstMemory a, ConstMemory b, std::span<std::uint32_t> room) {
  std::size_t count = 0;
  std::size_t at = 0;
  Matches matches;
  std::array<std::uint32_t, kStretchUnits + 4> found;
  for (; at + kStretchBytes <= a.size(); at += kStretchBytes) {
    match(&a[at], &b[at], &b[std::min(at + 2 * kStretchBytes, b.size() - kStretchBytes)], matches);
    std::uint32_t* end = found.data();
    for (std::size_t word = 0; word < kStretchWords; ++word) {
      end = list(~matches[word], static_cast<std::uint32_t>(at / kUnitBytes + word * kWordUnits), end);
    }
    const std::size_t before = std::exchange(count, count + (end - found.data()));
    if (count > room.size()) return count;
    std::copy(found.data(), end, room.data() + before);
  }
  for (; at < a.size() && count <= room.size(); at += kUnitBytes) {
    if (std::memcmp(&a[at], &b[at], kUnitBytes) == 0) continue;
    if (count < room.size()) room[count] = static_cast<std::uint32_t>(at / kUnitBytes);
    ++count;
  }
  return count;
}

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reshard {
namespace {

HWY_EXPORT(list_differences);

}  // namespace

std::optional<Units> find_differences(ConstMemory a, ConstMemory b, std::span<std::uint32_t> room) {
  const std::size_t count = HWY_DYNAMIC_DISPATCH(list_differences)(a, b, room);
  return count <= room.size() ? std::optional<Units>(room.first(count)) : std::nullopt;
}

}  // namespace reshard
#endif
