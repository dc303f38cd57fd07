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

#include <hwy/highway.h>

#include "resharder/cpu/half.h"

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
using Words = hn::Vec<WordTag>;

/// Loads as bytes, since a tensor in a file may start at an odd address.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load(Tag tag, const std::byte* from) {
  return hn::BitCast(tag, hn::LoadU(hn::Repartition<std::uint8_t, Tag>(), reinterpret_cast<const std::uint8_t*>(from)));
}

/// The low halves of two vectors of words, as one vector.
HWY_INLINE Bytes low_halves(Words first, Words second) {
  return hn::BitCast(ByteTag(),
                     hn::ConcatEven(ShortTag(), hn::BitCast(ShortTag(), second), hn::BitCast(ShortTag(), first)));
}

// A format has `widen`, which loads elements as fp32 bit patterns; and, if it has 16 bits, `narrow`, which
// rounds such patterns into the low halves of their words.

struct F32 {
  static constexpr std::size_t kSize = 4;
  static HWY_INLINE Words widen(const std::byte* from) { return load(WordTag(), from); }
};

struct BF16 {
  static constexpr std::size_t kSize = 2;

  static HWY_INLINE Words widen(const std::byte* from) {
    return hn::ShiftLeft<16>(hn::PromoteTo(WordTag(), load(HalfWidthTag(), from)));
  }

  /// Highway's own demotion truncates.
  static HWY_INLINE Words narrow(Words bits) {
    const WordTag tag;
    const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1));
    const Words rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(tag, 0x7fff)), odd));
    // Rounding would carry some NaNs into infinity or zero.
    return hn::IfThenElse(hn::RebindMask(tag, hn::IsNaN(hn::BitCast(FloatTag(), bits))), hn::Set(tag, 0x7fc0), rounded);
  }
};

/// Highway's fp16 is right only where the CPU converts it. Elsewhere it truncates and loses infinities.
struct F16 {
  static constexpr std::size_t kSize = 2;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  using Tag = hn::Rebind<hwy::float16_t, WordTag>;

  static HWY_INLINE Words widen(const std::byte* from) {
    return hn::BitCast(WordTag(), hn::PromoteTo(FloatTag(), load(Tag(), from)));
  }

  static HWY_INLINE Words narrow(Words bits) {
    return hn::PromoteTo(WordTag(), hn::BitCast(HalfWidthTag(), hn::DemoteTo(Tag(), hn::BitCast(FloatTag(), bits))));
  }
#else
  static HWY_INLINE Words widen(const std::byte* from) {
    std::array<std::uint32_t, kLine / 4> words{};
    hn::StoreU(hn::PromoteTo(WordTag(), load(HalfWidthTag(), from)), WordTag(), words.data());
    for (std::uint32_t& word : std::span(words).first(hn::Lanes(WordTag()))) {
      word = std::bit_cast<std::uint32_t>(half_to_float(static_cast<std::uint16_t>(word)));
    }
    return hn::LoadU(WordTag(), words.data());
  }

  static HWY_INLINE Words narrow(Words bits) {
    std::array<std::uint32_t, kLine / 4> words{};
    hn::StoreU(bits, WordTag(), words.data());
    for (std::uint32_t& word : std::span(words).first(hn::Lanes(WordTag())))
      word = float_to_half(std::bit_cast<float>(word));
    return hn::LoadU(WordTag(), words.data());
  }
#endif
};

// A conversion has the sizes of an element before and after, and `next`, which makes one vector of output.

template <class From, class To>
struct Cast {
  static constexpr std::size_t kFrom = From::kSize;
  static constexpr std::size_t kTo = To::kSize;

  static HWY_INLINE Bytes next(const std::byte* from) {
    if constexpr (kTo == F32::kSize) {
      return hn::BitCast(ByteTag(), From::widen(from));
    } else {
      return low_halves(To::narrow(From::widen(from)), To::narrow(From::widen(from + hn::Lanes(WordTag()) * kFrom)));
    }
  }
};

/// Its elements are bytes, whatever the type.
struct Unchanged {
  static constexpr std::size_t kFrom = 1;
  static constexpr std::size_t kTo = 1;

  static HWY_INLINE Bytes next(const std::byte* from) { return load(ByteTag(), from); }
};

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
