#include "backends/devices/cpu/kernels/digest.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "interface/digest.h"

#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/devices/cpu/kernels/digest.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "backends/devices/cpu/kernels/casts-inl.h"
// clang-format on

#ifndef RESHARD_DIGEST_KERNELS_ONCE
#define RESHARD_DIGEST_KERNELS_ONCE
namespace reshard {
namespace {

using digest::kBlock;
constexpr int kBlockBits = std::countr_zero<std::uint64_t>(kBlock);

/// The keys of a block in both sums, for words that are kept as their upper halves alone, or as both. Zeros on either
/// side let a vector reach past the block's ends. They are those of every `kStep`-th place from `kFirst` on.
template <std::int64_t kHalves, std::int64_t kStep = 1, std::int64_t kFirst = 0>
struct PlaceKeys {
  static constexpr std::int64_t kMargin = 32;
  using Table = std::array<std::int16_t, kBlock / kStep * kHalves + 2 * kMargin>;

  static constexpr Table table_of(digest::Sum sum) {
    Table table{};
    for (std::int64_t at = 0; at < kBlock / kStep * kHalves; ++at) {
      const digest::Half half = (at + 1) % kHalves == 0 ? digest::Half::upper : digest::Half::lower;
      table[kMargin + at] = digest::place_key(sum, half, at / kHalves * kStep + kFirst);
    }
    return table;
  }

  alignas(64) static constexpr std::array kTables{table_of(digest::Sum::high), table_of(digest::Sum::low)};
  static constexpr const std::int16_t* kHigh = &kTables[0][kMargin];
  static constexpr const std::int16_t* kLow = &kTables[1][kMargin];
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
      const auto term = [&](const std::int16_t* keys) {
        return static_cast<std::uint32_t>(lower * keys[at]) + static_cast<std::uint32_t>(upper * keys[at + 1]);
      };
      sum += {term(Keys::kHigh), term(Keys::kLow)};
    }
    total += sum * digest::multiplier(key, block);
  }
  return total;
}

Digest one_by_one(const ElementRows& elements, std::uint64_t key, const Copy::Place& place) {
  Digest total;
  for (std::int64_t row = 0; row < elements.rows; ++row) {
    total += one_by_one(elements.dtype, elements.first + row * elements.row_bytes, elements.columns, key,
                        place.position + row * place.row_stride, place.column_stride);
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

/// Integers, in which quantised weights are often packed.
struct U8 {
  static constexpr std::size_t kSize = 1;
  static HWY_INLINE Words widen(const std::byte* from) {
    return hn::PromoteTo(WordTag(), load(hn::Rebind<std::uint8_t, WordTag>(), from));
  }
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

  /// Whether two vectors' worth have no zero, subnormal or NaN. Few weights are such, and the others only need their
  /// bits moved.
  static HWY_INLINE bool are_normal(const std::byte* from) {
    const hn::RebindToSigned<ByteTag> tag;
    return hn::AllTrue(tag,
                       hn::Gt(hn::And(hn::Add(load(tag, from), hn::Set(tag, 1)), hn::Set(tag, 0x7f)), hn::Set(tag, 8)));
  }

  /// next() of the others, flipped.
  static HWY_INLINE Halves flipped_normals(const std::byte* from) {
    const HalfTag tag;
    const Halves shifted = hn::ShiftLeft<4>(hn::PromoteTo(tag, load(hn::Rebind<std::int8_t, HalfTag>(), from)));
    return hn::Sub(hn::Set(tag, digest::kFlipped - (upper_half(8) - (8 << 4))),
                   hn::And(shifted, hn::Set(tag, static_cast<std::int16_t>(0x87f0))));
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

/// Not SumOfLanes: with AVX-512, GCC adds those as signed numbers, which must not overflow.
HWY_INLINE std::uint32_t sum_of(Words words) {
  std::array<std::uint32_t, hn::MaxLanes(WordTag())> lanes{};
  hn::StoreU(words, WordTag(), lanes.data());
  std::uint32_t sum = 0;
  for (const std::uint32_t lane : lanes) sum += lane;
  return sum;
}

/// For elements that lie `kStep` apart in their tensor. Positions and places here count only those of their own kind,
/// even or odd, so all rows must be of one kind.
template <class Reading, std::int64_t kStep = 1>
HWY_NOINLINE Digest digest_as(const ElementRows& elements, std::uint64_t key, const Copy::Place& place) {
  using Even = PlaceKeys<Reading::kHalves, kStep>;
  using Odd = PlaceKeys<Reading::kHalves, kStep, kStep - 1>;
  constexpr std::int64_t kPlaces = kBlock / kStep;
  constexpr int kPlaceBits = std::countr_zero<std::uint64_t>(kPlaces);
  const bool is_odd = place.position % kStep != 0;
  const std::int16_t* const high_keys = is_odd ? Odd::kHigh : Even::kHigh;
  const std::int16_t* const low_keys = is_odd ? Odd::kLow : Even::kLow;
  const auto per_vector = static_cast<std::int64_t>(hn::Lanes(HalfTag())) / Reading::kHalves;
  const std::int64_t columns = elements.columns;
  if (columns < per_vector) return one_by_one(elements, key, place);
  constexpr std::uint32_t kFlips = digest::kFlipped << 16 | (Reading::kHalves == 1 ? digest::kFlipped : 0);
  const Halves flips = hn::BitCast(HalfTag(), hn::Set(WordTag(), kFlips));

  Words total_high = hn::Zero(WordTag());
  Words total_low = total_high;
  Sums high = hn::Zero(SumTag());
  Sums low = high;
  std::int64_t block = place.position >> kBlockBits;
  const auto close_block = [&]() HWY_ATTR {
    const Digest multiplier = digest::multiplier(key, block);
    total_high = add_multiple(total_high, high, multiplier.high);
    total_low = add_multiple(total_low, low, multiplier.low);
    // Not by std::exchange, which is compiled without these instructions, and mangles a vector unless it is inlined.
    high = low = hn::Zero(SumTag());
  };
  const auto add = [&](Halves halves, std::int64_t at) HWY_ATTR {
    high = add_products(high, halves, high_keys + at * Reading::kHalves);
    low = add_products(low, halves, low_keys + at * Reading::kHalves);
  };

  const auto enter_block_of = [&](std::int64_t position) HWY_ATTR {
    if (position >> kPlaceBits == block) return;
    close_block();
    block = position >> kPlaceBits;
  };

  // Most short rows lie within one block. Their last vector ends with the row, so it may overlap the one before it.
  constexpr std::int64_t kShortVectors = std::is_same_v<Reading, E4M3AsHalves> ? 1 : 8;
  const std::int64_t easy_places = columns <= kShortVectors * per_vector ? kPlaces - columns + 1 : 0;
  const std::int64_t last = columns - per_vector;
  const auto overlap = hn::FirstN(HalfTag(), (-columns & (per_vector - 1)) * Reading::kHalves);
  const std::byte* from = elements.first;
  const auto halves_at = [&](std::int64_t column)
                             HWY_ATTR { return hn::Xor(Reading::next(from + column * Reading::kSize), flips); };
  for (std::int64_t row = 0; row < elements.rows; ++row) {
    from = elements.first + row * elements.row_bytes;
    const std::int64_t position = (place.position + row * place.row_stride) / kStep;
    if (const std::int64_t first = position & (kPlaces - 1); HWY_LIKELY(first < easy_places)) {
      enter_block_of(position);
      for (std::int64_t column = 0; column < last; column += per_vector) add(halves_at(column), first + column);
      add(hn::IfThenZeroElse(overlap, halves_at(last)), first + last);
      continue;
    }
    for (std::int64_t column = 0; column < columns;) {
      enter_block_of(position + column);
      const std::int64_t first = position - block * kPlaces;  // The place in this block of column 0.
      const std::int64_t end = std::min(columns, kPlaces - first);
      for (; column + 2 * per_vector <= end; column += 2 * per_vector) {
        if constexpr (std::is_same_v<Reading, E4M3AsHalves>) {
          if (HWY_LIKELY(Reading::are_normal(from + column))) {
            add(Reading::flipped_normals(from + column), first + column);
            add(Reading::flipped_normals(from + column + per_vector), first + column + per_vector);
            continue;
          }
        }
        add(halves_at(column), first + column);
        add(halves_at(column + per_vector), first + column + per_vector);
      }
      if (column + per_vector <= end) {
        add(halves_at(column), first + column);
        column += per_vector;
      }
      if (column < end) {
        // This vector stays within the row, so it may overlap the one before it.
        const std::int64_t start = std::min(column, last);
        add(hn::IfThenZeroElse(hn::FirstN(HalfTag(), (column - start) * Reading::kHalves), halves_at(start)),
            first + start);
        column = end;
      }
    }
  }
  close_block();
  return {sum_of(total_high), sum_of(total_low)};
}

}  // namespace

Digest digest_elements(const ElementRows& elements, std::uint64_t key, const Copy::Place& place) {
  if (place.column_stride == 1) {
    if (elements.dtype == DType::bf16) return digest_as<BF16AsHalves>(elements, key, place);
    if (size_of(elements.dtype) == 4) return digest_as<AsWords<F32>>(elements, key, place);
    if (elements.dtype == DType::u8 || elements.dtype == DType::i8) return digest_as<AsWords<U8>>(elements, key, place);
    if (elements.dtype == DType::f16) return digest_as<AsWords<F16>>(elements, key, place);
    if (elements.dtype == DType::f8_e4m3) return digest_as<E4M3AsHalves>(elements, key, place);
  }
  if (place.column_stride == 2 && (elements.rows == 1 || place.row_stride % 2 == 0)) {
    if (elements.dtype == DType::bf16) return digest_as<BF16AsHalves, 2>(elements, key, place);
    if (size_of(elements.dtype) == 4) return digest_as<AsWords<F32>, 2>(elements, key, place);
    if (elements.dtype == DType::f16) return digest_as<AsWords<F16>, 2>(elements, key, place);
  }
  return one_by_one(elements, key, place);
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

Digest gain_of(const Copy& copy, const std::byte* now, const std::byte* before, std::span<const std::uint32_t> changed,
               std::uint64_t key) {
  using Keys = PlaceKeys<1>;
  constexpr std::int64_t kSize = sizeof(std::uint16_t);
  const auto half_at = [](const std::byte* buffer, std::int64_t element) -> std::int32_t {
    std::uint16_t bits = 0;
    std::memcpy(&bits, buffer + element * kSize, kSize);
    return static_cast<std::int16_t>(bits ^ digest::kFlipped);
  };
  Digest total;
  auto next = changed.begin();
  for (std::int64_t row = 0; next != changed.end(); ++row) {
    const std::int64_t first = (copy.from.offset + row * copy.from.row_stride) / kSize;
    const std::int64_t start = copy.place.position + row * copy.place.row_stride;
    for (; next != changed.end() && *next < first + copy.columns; ++next) {
      if (*next < first) continue;
      const std::int64_t position = start + (*next - first) * copy.place.column_stride;
      const auto step = static_cast<std::uint32_t>(half_at(now, *next) - half_at(before, *next));
      const std::int64_t at = position & (kBlock - 1);
      total += digest::multiplier(key, position >> kBlockBits) * Digest{step * Keys::kHigh[at], step * Keys::kLow[at]};
    }
  }
  return total;
}

}  // namespace reshard
#endif
