#include "resharder/cpu/digest_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "interface/digest.h"

#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "resharder/cpu/digest_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "resharder/cpu/casts-inl.h"
// clang-format on

#ifndef RESHARD_DIGEST_KERNELS_ONCE
#define RESHARD_DIGEST_KERNELS_ONCE
namespace reshard {
namespace {

using digest::kBlock;

/// The keys of a block in both sums, for words that are kept as their upper halves alone, or as both.
template <std::int64_t kHalves>
struct PlaceKeys {
  using Keys = std::array<std::int16_t, kBlock * kHalves>;

  static constexpr Keys of(digest::Sum sum) {
    Keys keys{};
    for (std::int64_t at = 0; at < std::ssize(keys); ++at) {
      keys[at] =
          digest::place_key(sum, (at + 1) % kHalves == 0 ? digest::Half::upper : digest::Half::lower, at / kHalves);
    }
    return keys;
  }

  alignas(64) static constexpr Keys kHigh = of(digest::Sum::high);
  alignas(64) static constexpr Keys kLow = of(digest::Sum::low);
};

/// Of `count` elements that lie end to end in memory, but `step` apart in their tensor.
Digest one_by_one(DType dtype, const std::byte* from, std::int64_t count, std::uint64_t key, std::int64_t position,
                  std::int64_t step) {
  using Keys = PlaceKeys<2>;
  const std::int64_t size = size_of(dtype);
  Digest total;
  for (std::int64_t index = 0; index < count;) {
    const std::int64_t block = position / kBlock;
    Digest sum;
    for (; index < count && position / kBlock == block; ++index, position += step) {
      std::uint64_t bits = 0;
      size == 2 ? std::memcpy(&bits, from + 2 * index, 2) : std::memcpy(&bits, from + size * index, size);
      const std::uint32_t word = digest::word_of(dtype, bits);
      const std::int32_t lower = static_cast<std::int16_t>(word);
      const std::int32_t upper = static_cast<std::int16_t>(word >> 16 ^ digest::kFlipped);
      const std::int64_t at = 2 * (position % kBlock);
      const auto term = [&](const Keys::Keys& keys) {
        return static_cast<std::uint32_t>(lower * keys[at]) + static_cast<std::uint32_t>(upper * keys[at + 1]);
      };
      sum += {term(Keys::kHigh), term(Keys::kLow)};
    }
    total += sum * digest::multiplier(key, block);
  }
  return total;
}

}  // namespace
}  // namespace reshard
#endif

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {
namespace {

using HalfTag = hn::Repartition<std::int16_t, ByteTag>;
using SumTag = hn::Repartition<std::int32_t, ByteTag>;
using Halves = hn::Vec<HalfTag>;
using Sums = hn::Vec<SumTag>;

// A reading has the bytes of an element, how many halves of its word can be other than zero, and `next`, which loads
// a vector of those halves.

template <class Format>
struct AsWords {
  static constexpr std::int64_t kSize = Format::kSize;
  static constexpr std::int64_t kHalves = 2;
  static HWY_INLINE Halves next(const std::byte* from) { return hn::BitCast(HalfTag(), Format::widen(from)); }
};

struct BF16AsHalves {
  static constexpr std::int64_t kSize = 2;
  static constexpr std::int64_t kHalves = 1;
  static HWY_INLINE Halves next(const std::byte* from) { return load(HalfTag(), from); }
};

struct E4M3AsHalves {
  static constexpr std::int64_t kSize = 1;
  static constexpr std::int64_t kHalves = 1;

  static constexpr std::int16_t upper_half(std::uint64_t bits) {
    return static_cast<std::int16_t>(digest::word_of(DType::f8_e4m3, bits) >> 16);
  }

  static HWY_INLINE Halves next(const std::byte* from) {
    alignas(16) static constexpr std::array kSubnormals{upper_half(0), upper_half(1), upper_half(2), upper_half(3),
                                                        upper_half(4), upper_half(5), upper_half(6), upper_half(7)};
    const HalfTag tag;
    const Halves bits = hn::PromoteTo(tag, load(hn::Rebind<std::uint8_t, HalfTag>(), from));
    const Halves magnitude = hn::And(bits, hn::Set(tag, 0x7f));
    const Halves index = hn::And(bits, hn::Set(tag, 7));
    const Halves both_bytes = hn::Add(hn::Mul(index, hn::Set(tag, 0x202)), hn::Set(tag, 0x100));
    Halves value = hn::Add(hn::ShiftLeft<4>(magnitude), hn::Set(tag, upper_half(8) - (8 << 4)));
    value = hn::IfThenElse(hn::Eq(magnitude, index),
                           hn::TableLookupBytes(hn::LoadDup128(tag, kSubnormals.data()), both_bytes), value);
    value = hn::IfThenElse(hn::Eq(magnitude, hn::Set(tag, 0x7f)), hn::Set(tag, upper_half(0x7f)), value);
    return hn::Or(value, hn::ShiftLeft<8>(hn::Xor(bits, magnitude)));
  }
};

HWY_INLINE Sums add_products(Sums sums, Halves halves, const std::int16_t* keys) {
  Sums more = hn::Zero(SumTag());
  sums = hn::ReorderWidenMulAccumulate(SumTag(), halves, hn::LoadU(HalfTag(), keys), sums, more);
  return hn::Add(sums, more);
}

HWY_INLINE Words add_multiple(Words total, Sums sums, std::uint32_t multiplier) {
  return hn::Add(total, hn::Mul(hn::BitCast(WordTag(), sums), hn::Set(WordTag(), multiplier)));
}

template <class Reading>
Digest digest_as(const ElementRows elements, std::uint64_t key, const Copy::Place place) {
  using Keys = PlaceKeys<Reading::kHalves>;
  const auto per_vector = static_cast<std::int64_t>(hn::Lanes(HalfTag())) / Reading::kHalves;
  constexpr std::uint32_t kFlips = digest::kFlipped << 16 | (Reading::kHalves == 1 ? digest::kFlipped : 0);
  const Halves flips = hn::BitCast(HalfTag(), hn::Set(WordTag(), kFlips));

  Digest rest;
  Words total_high = hn::Zero(WordTag());
  Words total_low = total_high;
  Sums high = hn::Zero(SumTag());
  Sums low = high;
  std::int64_t block = place.position / kBlock;
  const auto close_block = [&]() HWY_ATTR {
    const Digest multiplier = digest::multiplier(key, block);
    total_high = add_multiple(total_high, std::exchange(high, hn::Zero(SumTag())), multiplier.high);
    total_low = add_multiple(total_low, std::exchange(low, hn::Zero(SumTag())), multiplier.low);
  };
  const auto add = [&](Halves halves, std::int64_t at) HWY_ATTR {
    high = add_products(high, halves, Keys::kHigh.data() + at * Reading::kHalves);
    low = add_products(low, halves, Keys::kLow.data() + at * Reading::kHalves);
  };

  for (std::int64_t row = 0; row < elements.rows; ++row) {
    const std::byte* from = elements.first + row * elements.row_bytes;
    std::uint64_t position = place.position + row * place.row_stride;
    for (std::int64_t left = elements.columns; left > 0;) {
      const auto start = static_cast<std::int64_t>(position % kBlock);
      const std::int64_t count = std::min(left, kBlock - start);
      if (count < per_vector) {
        rest += one_by_one(elements.dtype, from, count, key, static_cast<std::int64_t>(position), 1);
      } else {
        if (const auto own = static_cast<std::int64_t>(position / kBlock); own != block) {
          close_block();
          block = own;
        }
        const std::int64_t last = count - per_vector;
        std::int64_t at = 0;
#pragma GCC unroll 4
        for (; at <= last; at += per_vector) add(hn::Xor(Reading::next(from + at * Reading::kSize), flips), start + at);
        if (at < count) {
          // The last vector overlaps the one before it.
          const auto counted = hn::FirstN(HalfTag(), (at - last) * Reading::kHalves);
          add(hn::IfThenZeroElse(counted, hn::Xor(Reading::next(from + last * Reading::kSize), flips)), start + last);
        }
      }
      from += count * Reading::kSize;
      position += count;
      left -= count;
    }
  }
  close_block();
  return rest +=
         {hn::GetLane(hn::SumOfLanes(WordTag(), total_high)), hn::GetLane(hn::SumOfLanes(WordTag(), total_low))};
}

}  // namespace

Digest digest_elements(const ElementRows& elements, std::uint64_t key, const Copy::Place& place) {
  if (place.column_stride == 1) {
    if (elements.dtype == DType::bf16) return digest_as<BF16AsHalves>(elements, key, place);
    if (elements.dtype == DType::f32) return digest_as<AsWords<F32>>(elements, key, place);
    if (elements.dtype == DType::f16) return digest_as<AsWords<F16>>(elements, key, place);
    if (elements.dtype == DType::f8_e4m3) return digest_as<E4M3AsHalves>(elements, key, place);
  }
  Digest total;
  for (std::int64_t row = 0; row < elements.rows; ++row) {
    total += one_by_one(elements.dtype, elements.first + row * elements.row_bytes, elements.columns, key,
                        place.position + row * place.row_stride, place.column_stride);
  }
  return total;
}

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reshard {
namespace {

HWY_EXPORT(digest_elements);

}  // namespace

Digest digest_of(const ElementRows& elements, std::uint64_t key, const Copy::Place& place) {
  return HWY_DYNAMIC_DISPATCH(digest_elements)(elements, key, place);
}

}  // namespace reshard
#endif
