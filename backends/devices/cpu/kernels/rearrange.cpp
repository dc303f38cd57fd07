#include "backends/devices/cpu/kernels/rearrange.h"

#include <cstring>
#include <span>
#include <type_traits>

#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/devices/cpu/kernels/rearrange.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "backends/devices/cpu/kernels/casts-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {
namespace {

template <class Element>
struct Rearranger {
  using Tag = hn::Full128<Element>;
  static constexpr std::int64_t kSize = sizeof(Element);
  /// Of the squares that are transposed in registers.
  static constexpr std::int64_t kSide = 16 / kSize;

  /// The strides are from one vector to the next. Each round is a perfect shuffle of the two halves of the square.
  static HWY_INLINE void transpose_square(const std::byte* from, std::int64_t from_stride, std::byte* to,
                                          std::int64_t to_stride) {
    hn::Vec<Tag> vectors[kSide];
#pragma GCC unroll 16
    for (std::int64_t at = 0; at < kSide; ++at) vectors[at] = load(Tag(), from + at * from_stride);
#pragma GCC unroll 4
    for (std::int64_t round = 1; round < kSide; round *= 2) {
      hn::Vec<Tag> shuffled[kSide];
#pragma GCC unroll 8
      for (std::int64_t at = 0; at < kSide / 2; ++at) {
        shuffled[2 * at] = hn::InterleaveLower(Tag(), vectors[at], vectors[at + kSide / 2]);
        shuffled[2 * at + 1] = hn::InterleaveUpper(Tag(), vectors[at], vectors[at + kSide / 2]);
      }
#pragma GCC unroll 16
      for (std::int64_t at = 0; at < kSide; ++at) vectors[at] = shuffled[at];
    }
    const hn::Full128<std::uint8_t> bytes;
#pragma GCC unroll 16
    for (std::int64_t at = 0; at < kSide; ++at) {
      hn::StoreU(hn::BitCast(bytes, vectors[at]), bytes, reinterpret_cast<std::uint8_t*>(to + at * to_stride));
    }
  }

  /// The last square along each axis ends with the copy, so it may overlap the one before it.
  static void transpose(const Copy copy, const std::byte* from, std::byte* to) {
    const std::int64_t from_stride = copy.from.row_stride + copy.from.column_stride - kSize;
    const std::int64_t to_stride = copy.to.row_stride + copy.to.column_stride - kSize;
    for (std::int64_t left = 0; left < copy.columns; left += kSide) {
      const std::int64_t column = HWY_MIN(left, copy.columns - kSide);
      for (std::int64_t top = 0; top < copy.rows; top += kSide) {
        const std::int64_t row = HWY_MIN(top, copy.rows - kSide);
        transpose_square(from + row * copy.from.row_stride + column * copy.from.column_stride, from_stride,
                         to + row * copy.to.row_stride + column * copy.to.column_stride, to_stride);
      }
    }
  }

  /// Steps that are constants let the compiler use vectors, or at least fold them into the addresses.
  template <class FromStep, class ToStep>
  static void along_rows(const Copy copy, const std::byte* from, FromStep from_step, std::byte* to, ToStep to_step) {
    for (std::int64_t row = 0; row < copy.rows; ++row) {
      const std::byte* __restrict source = from + row * copy.from.row_stride;
      std::byte* __restrict target = to + row * copy.to.row_stride;
#pragma GCC unroll 8
      for (std::int64_t at = 0; at < copy.columns; ++at)
        std::memcpy(target + at * to_step, source + at * from_step, kSize);
    }
  }

  static void run(const Copy& copy, const std::byte* from, std::byte* to) {
    constexpr std::integral_constant<std::int64_t, kSize> kEach;
    constexpr std::integral_constant<std::int64_t, 2 * kSize> kEverySecond;
    const std::int64_t from_step = copy.from.column_stride;
    const std::int64_t to_step = copy.to.column_stride;
    if (from_step == kEach && to_step == kEach) {
      for (std::int64_t row = 0; row < copy.rows; ++row) {
        std::memcpy(to + row * copy.to.row_stride, from + row * copy.from.row_stride, copy.columns * kSize);
      }
      return;
    }
    const bool transposes =
        (from_step == kEach && copy.to.row_stride == kEach) || (to_step == kEach && copy.from.row_stride == kEach);
    if (transposes && copy.rows >= kSide && copy.columns >= kSide) return transpose(copy, from, to);
    if (from_step == kEach && to_step == kEverySecond) return along_rows(copy, from, kEach, to, kEverySecond);
    if (from_step == kEverySecond && to_step == kEach) return along_rows(copy, from, kEverySecond, to, kEach);
    along_rows(copy, from, from_step, to, to_step);
  }
};

}  // namespace

void rearrange_elements(const Copy& copy, const std::byte* from, std::byte* to) {
  const std::int64_t size = size_of(copy.from.dtype);
  if (size == 1) return Rearranger<std::uint8_t>::run(copy, from, to);
  if (size == 2) return Rearranger<std::uint16_t>::run(copy, from, to);
  if (size == 4) return Rearranger<std::uint32_t>::run(copy, from, to);
  Rearranger<std::uint64_t>::run(copy, from, to);
}

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reshard {
namespace {

HWY_EXPORT(rearrange_elements);

}  // namespace

void rearrange(const Copy& copy, const std::byte* from, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(rearrange_elements)(copy, from, to);
}

}  // namespace reshard
#endif
