#include "transforms/fp8_kernels.h"

#include <cstring>

#include "interface/block_fp8.h"
#include "transforms/e4m3.h"

// One lane cannot hold two halves of a word, so the portable fallback emulates 128 bits instead.
#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "transforms/fp8_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace reshard::transforms::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::int64_t kLine = 64;
constexpr std::int64_t kValueBytes = 2;
// How far ahead of the kernels memory is fetched.
constexpr std::int64_t kLeadBytes = 4096;

using ByteTag = hn::CappedTag<std::uint8_t, kLine>;
using ShortTag = hn::Repartition<std::uint16_t, ByteTag>;
using SignedTag = hn::Repartition<std::int16_t, ByteTag>;
using WordTag = hn::Repartition<std::uint32_t, ByteTag>;
using FloatTag = hn::Repartition<float, ByteTag>;
using Shorts = hn::Vec<ShortTag>;
using Floats = hn::Vec<FloatTag>;

HWY_INLINE Shorts load(const std::byte* from) {
  return hn::BitCast(ShortTag(), hn::LoadU(ByteTag(), reinterpret_cast<const std::uint8_t*>(from)));
}

HWY_INLINE std::uint16_t load_one(const std::byte* from) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, from, sizeof(bits));
  return bits;
}

/// The address may lie beyond the tile, so it is worked out as a number.
HWY_INLINE void prefetch(const std::byte* from, std::int64_t lead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + lead));  // NOLINT(*-to-ptr)
}

/// The same columns, some rows further on.
std::int64_t lead_of(const Tile& values) {
  return ceil_div(kLeadBytes, values.rect.columns.size() * kValueBytes) * values.stride;
}

HWY_INLINE Shorts magnitudes(Shorts values) { return hn::And(values, hn::Set(ShortTag(), 0x7fff)); }

#if HWY_TARGET == HWY_AVX2

// Highway leaves the order of lanes open in the instructions that make this half again as fast.

/// 16 times the code of each product, from magnitudes as fp32.
HWY_INLINE __m256i encode_words(__m256i magnitudes, __m256 multiplier) {
  constexpr std::uint32_t kCoarse = (127 + fp8::kDroppedBits) << 23;
  // In the lower half of each sum, this is a negative number that cancels the least exponent.
  constexpr std::uint32_t kStart = 0x10000 - 8 * (fp8::kLeastExponent + fp8::kDroppedBits);
  const __m256 product = _mm256_mul_ps(_mm256_castsi256_ps(magnitudes), multiplier);
  const __m256i power = _mm256_max_epi32(_mm256_and_si256(_mm256_castps_si256(product), _mm256_set1_epi32(0x7f800000)),
                                         _mm256_set1_epi32(fp8::kLeastExponent << 23));
  const __m256 sum =
      _mm256_fmadd_ps(_mm256_castsi256_ps(power), _mm256_castsi256_ps(_mm256_set1_epi32(kCoarse | kStart)), product);
  return _mm256_madd_epi16(_mm256_castps_si256(sum), _mm256_set1_epi32(1 << 16 | 16));
}

HWY_INLINE __m256i encode_magnitudes(Shorts values, Floats multiplier) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i bits = magnitudes(values).raw;
  return _mm256_srli_epi16(_mm256_packs_epi32(encode_words(_mm256_unpacklo_epi16(zero, bits), multiplier.raw),
                                              encode_words(_mm256_unpackhi_epi16(zero, bits), multiplier.raw)),
                           4);
}

HWY_INLINE hn::Vec<ByteTag> encode(Shorts first, Shorts second, Floats multiplier) {
  const __m256i codes =
      _mm256_packus_epi16(encode_magnitudes(first, multiplier), encode_magnitudes(second, multiplier));
  const __m256i signs = _mm256_and_si256(_mm256_packs_epi16(first.raw, second.raw), _mm256_set1_epi8(-0x80));
  return {_mm256_permute4x64_epi64(_mm256_or_si256(codes, signs), 0xd8)};
}

#else

// Lanes of 16 bits are widened in place: the even ones in one vector, and the odd ones in another.

HWY_INLINE Floats evens(Shorts values) {
  return hn::BitCast(FloatTag(), hn::ShiftLeft<16>(hn::BitCast(WordTag(), values)));
}

HWY_INLINE Floats odds(Shorts values) {
  return hn::BitCast(FloatTag(), hn::And(hn::BitCast(WordTag(), values), hn::Set(WordTag(), 0xffff0000)));
}

HWY_INLINE Shorts upper_halves(Floats even, Floats odd) {
  return hn::OddEven(hn::BitCast(ShortTag(), odd),
                     hn::BitCast(ShortTag(), hn::ShiftRight<16>(hn::BitCast(WordTag(), even))));
}

HWY_INLINE Shorts lower_halves(Floats even, Floats odd) {
  return hn::OddEven(hn::BitCast(ShortTag(), hn::ShiftLeft<16>(hn::BitCast(WordTag(), odd))),
                     hn::BitCast(ShortTag(), even));
}

/// fp8::encode of each product, in the lower byte of its lane.
HWY_INLINE hn::Vec<ByteTag> encode(Shorts values, Floats multiplier) {
  const ShortTag tag;
  const Floats even = hn::Mul(evens(magnitudes(values)), multiplier);
  const Floats odd = hn::Mul(odds(magnitudes(values)), multiplier);
  const Shorts exponent =
      hn::SaturatedSub(hn::And(upper_halves(even, odd), hn::Set(tag, 0x7f80)), hn::Set(tag, fp8::kLeastExponent << 7));
  const Shorts coarse = hn::Add(exponent, hn::Set(tag, (fp8::kLeastExponent + fp8::kDroppedBits) << 7));
  const Shorts steps = lower_halves(hn::Add(evens(coarse), even), hn::Add(odds(coarse), odd));
  const Shorts sign = hn::And(hn::ShiftRight<8>(values), hn::Set(tag, 0x80));
  return hn::BitCast(ByteTag(), hn::Or(sign, hn::Add(hn::ShiftRight<4>(exponent), steps)));
}

HWY_INLINE hn::Vec<ByteTag> encode(Shorts first, Shorts second, Floats multiplier) {
  return hn::ConcatEven(ByteTag(), encode(second, multiplier), encode(first, multiplier));
}

#endif

/// For `kRows` rows from `from` on. Reading several at once keeps more of the memory busy.
template <int kRows>
HWY_INLINE void raise_by_rows(const std::byte* from, std::int64_t stride, std::int64_t columns, std::int64_t lead,
                              std::uint16_t* largest) {
  const std::int64_t lanes = hn::Lanes(ShortTag());
  std::int64_t column = 0;
  while (column + kLine / kValueBytes <= columns) {
    for (int row = 0; row < kRows; ++row) prefetch(from + row * stride + column * kValueBytes, lead);
    for (std::int64_t done = 0; done < kLine / kValueBytes; done += lanes, column += lanes) {
      // Signed, since older CPUs compare only those.
      auto* at = reinterpret_cast<std::int16_t*>(largest + column);
      auto most = hn::LoadU(SignedTag(), at);
      for (int row = 0; row < kRows; ++row) {
        most = hn::Max(most, hn::BitCast(SignedTag(), magnitudes(load(from + row * stride + column * kValueBytes))));
      }
      hn::StoreU(most, SignedTag(), at);
    }
  }
  for (; column < columns; ++column) {
    for (int row = 0; row < kRows; ++row) {
      largest[column] =
          std::max<std::uint16_t>(largest[column], load_one(from + row * stride + column * kValueBytes) & 0x7fff);
    }
  }
}

}  // namespace

void raise_columns(const Tile& values, std::uint16_t* largest) {
  constexpr int kStreams = 4;
  const auto [rows, columns] = values.rect;
  const std::int64_t apart = rows.size() / kStreams;
  const std::int64_t lead = lead_of(values);
  for (std::int64_t row = rows.begin; row < rows.begin + apart; ++row) {
    raise_by_rows<kStreams>(values.row(row), apart * values.stride, columns.size(), lead, largest);
  }
  for (std::int64_t row = rows.begin + kStreams * apart; row < rows.end; ++row) {
    raise_by_rows<1>(values.row(row), 0, columns.size(), lead, largest);
  }
}

void encode_rows(const Tile& values, const float* multipliers, const Tile& to) {
  const Rect rect = values.rect;
  const std::int64_t width = rect.columns.size();
  const std::int64_t lanes = hn::Lanes(ByteTag());
  const std::int64_t lead = lead_of(values);
  const std::int64_t lead_to = lead_of(to);
  for (std::int64_t row = rect.rows.begin; row < rect.rows.end; ++row) {
    const std::byte* from = values.row(row);
    auto* codes = reinterpret_cast<std::uint8_t*>(to.row(row));
    const float* next = multipliers;
    std::int64_t column = 0;
    for (std::int64_t edge = fp8::kBlock - rect.columns.begin % fp8::kBlock; column < width; edge += fp8::kBlock) {
      const std::int64_t end = std::min(edge, width);
      const float multiplier = *next++;
      const Floats all = hn::Set(FloatTag(), multiplier);
      for (; column + lanes <= end; column += lanes) {
        const std::byte* at = from + column * kValueBytes;
        for (std::int64_t line = 0; line < lanes * kValueBytes; line += kLine) prefetch(at + line, lead);
        prefetch(reinterpret_cast<std::byte*>(codes + column), lead_to);
        hn::StoreU(encode(load(at), load(at + lanes), all), ByteTag(), codes + column);
      }
      for (; column < end; ++column) {
        codes[column] = fp8::encode(fp8::from_bf16(load_one(from + column * kValueBytes)) * multiplier);
      }
    }
  }
}

}  // namespace reshard::transforms::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reshard::transforms {
namespace {

HWY_EXPORT(raise_columns);
HWY_EXPORT(encode_rows);

}  // namespace

void raise_to_column_maxima(const Tile& values, std::uint16_t* largest) {
  HWY_DYNAMIC_DISPATCH(raise_columns)(values, largest);
}

void encode_row_of_blocks(const Tile& values, const float* multipliers, const Tile& to) {
  HWY_DYNAMIC_DISPATCH(encode_rows)(values, multipliers, to);
}

}  // namespace reshard::transforms
#endif
