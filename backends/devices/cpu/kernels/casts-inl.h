// Conversions of one vector's worth of elements. Highway includes this once for each instruction set.

#if defined(RESHARD_CASTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RESHARD_CASTS_INL_H
#undef RESHARD_CASTS_INL_H
#else
#define RESHARD_CASTS_INL_H
#endif

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <hwy/highway.h>

#include "interface/support/small_floats.h"

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kLine = 64;

// Vectors are at most a cache line, so that a whole number of them makes one.
using ByteTag = hn::CappedTag<std::uint8_t, kLine>;
using WordTag = hn::Repartition<std::uint32_t, ByteTag>;
using ShortTag = hn::Repartition<std::uint16_t, ByteTag>;
using HalfWidthTag = hn::Rebind<std::uint16_t, WordTag>;
using FloatTag = hn::Rebind<float, WordTag>;
using Bytes = hn::Vec<ByteTag>;
using Shorts = hn::Vec<ShortTag>;
using Words = hn::Vec<WordTag>;

/// Loads as bytes, since a tensor in a file may start at an odd address.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load(Tag tag, const std::byte* from) {
  return hn::BitCast(tag, hn::LoadU(hn::Repartition<std::uint8_t, Tag>(), reinterpret_cast<const std::uint8_t*>(from)));
}

// A format has `widen`, which loads elements as fp32 bit patterns; and, if it has 16 bits, `narrow`, which
// rounds two vectors of such patterns into one.

struct F32 {
  static constexpr std::size_t kSize = 4;
  static HWY_INLINE Words widen(const std::byte* from) { return load(WordTag(), from); }
};

struct BF16 {
  static constexpr std::size_t kSize = 2;
  static constexpr std::int16_t kLargest = 0x7f7f;

  static HWY_INLINE Words widen(const std::byte* from) {
    return hn::ShiftLeft<16>(hn::PromoteTo(WordTag(), load(HalfWidthTag(), from)));
  }

  /// Into the upper halves of the words. Highway's own demotion truncates.
  static HWY_INLINE Shorts round(Words bits) {
    const WordTag tag;
    const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1));
    const Words rounded = hn::Add(hn::Add(bits, hn::Set(tag, 0x7fff)), odd);
    // Rounding would carry some NaNs into infinity or zero.
    const auto is_nan = hn::RebindMask(tag, hn::IsNaN(hn::BitCast(FloatTag(), bits)));
    return hn::BitCast(ShortTag(), hn::IfThenElse(is_nan, hn::Set(tag, 0x7fc00000), rounded));
  }

  static HWY_INLINE Shorts narrow(Words first, Words second) {
    return hn::ConcatOdd(ShortTag(), round(second), round(first));
  }
};

/// Highway's fp16 is right only where the CPU converts it. Elsewhere it truncates and loses infinities.
struct F16 {
  static constexpr std::size_t kSize = 2;
  static constexpr std::int16_t kLargest = 0x7bff;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  using Tag = hn::Rebind<hwy::float16_t, WordTag>;

  static HWY_INLINE Words widen(const std::byte* from) {
    return hn::BitCast(WordTag(), hn::PromoteTo(FloatTag(), load(Tag(), from)));
  }

  static HWY_INLINE hn::Vec<HalfWidthTag> round(Words bits) {
    return hn::BitCast(HalfWidthTag(), hn::DemoteTo(Tag(), hn::BitCast(FloatTag(), bits)));
  }

  static HWY_INLINE Shorts narrow(Words first, Words second) {
    return hn::Combine(ShortTag(), round(second), round(first));
  }
#else
  static HWY_INLINE Words widen(const std::byte* from) {
    std::array<std::uint32_t, kLine / 4> words{};
    hn::StoreU(hn::PromoteTo(WordTag(), load(HalfWidthTag(), from)), WordTag(), words.data());
    for (std::uint32_t& word : std::span(words).first(hn::Lanes(WordTag()))) {
      word = widen_half(word);
    }
    return hn::LoadU(WordTag(), words.data());
  }

  static HWY_INLINE Shorts narrow(Words first, Words second) {
    std::array<std::uint32_t, kLine / 2> words{};
    std::array<std::uint16_t, kLine / 2> halves{};
    hn::StoreU(first, WordTag(), words.data());
    hn::StoreU(second, WordTag(), words.data() + hn::Lanes(WordTag()));
    for (std::size_t at = 0; at < hn::Lanes(ShortTag()); ++at)
      halves[at] = float_to_half(std::bit_cast<float>(words[at]));
    return hn::LoadU(ShortTag(), halves.data());
  }
#endif
};

/// The largest magnitudes of the 16-bit floats that have been written, lane by lane.
using PeakTag = hn::RebindToSigned<ShortTag>;
using Peaks = hn::Vec<PeakTag>;

// A conversion has the sizes of an element before and after; `next`, which makes one vector of output, and raises the
// peaks if it can overflow; and `may_have_overflowed`, which is whether they show an infinity or a NaN.

template <class From, class To>
struct Cast {
  static constexpr std::size_t kFrom = From::kSize;
  static constexpr std::size_t kTo = To::kSize;
  static constexpr bool kCanOverflow = kTo != F32::kSize && !std::is_same_v<From, F16>;

  static HWY_INLINE Bytes next(const std::byte* from, [[maybe_unused]] Peaks& peaks) {
    if constexpr (kTo == F32::kSize) {
      return hn::BitCast(ByteTag(), From::widen(from));
    } else {
      const Shorts narrowed = To::narrow(From::widen(from), From::widen(from + hn::Lanes(WordTag()) * kFrom));
      if constexpr (kCanOverflow) {
        peaks = hn::Max(peaks, hn::And(hn::BitCast(PeakTag(), narrowed), hn::Set(PeakTag(), 0x7fff)));
      }
      return hn::BitCast(ByteTag(), narrowed);
    }
  }

  static HWY_INLINE bool may_have_overflowed([[maybe_unused]] Peaks peaks) {
    if constexpr (kCanOverflow) {
      return !hn::AllFalse(PeakTag(), hn::Gt(peaks, hn::Set(PeakTag(), To::kLargest)));
    } else {
      return false;
    }
  }
};

/// Its elements are bytes, whatever the type.
struct Unchanged {
  static constexpr std::size_t kFrom = 1;
  static constexpr std::size_t kTo = 1;

  static HWY_INLINE Bytes next(const std::byte* from, Peaks& /*peaks*/) { return load(ByteTag(), from); }
  static HWY_INLINE bool may_have_overflowed(Peaks /*peaks*/) { return false; }
};

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
