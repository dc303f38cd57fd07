#include "backends/devices/cpu/kernels/quantize.h"

#include <array>
#include <cstring>
#include <utility>

#include "backends/devices/cpu/kernels/e4m3_lut.h"
#include "interface/quant_scheme.h"
#include "interface/support/small_floats.h"

// One lane cannot hold two halves of a word, so the portable fallback emulates 128 bits instead.
#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/devices/cpu/kernels/quantize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include "backends/devices/cpu/kernels/casts-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kValueBytes = 2;
constexpr std::int64_t kLineValues = kLine / kValueBytes;
// How far ahead of the kernels memory is fetched.
constexpr std::int64_t kLeadBytes = 4096;
// The digester gets so many codes at a time, and works on them while the next values are on their way.
constexpr std::int64_t kDigestedCodes = 4096;

using SignedTag = hn::Repartition<std::int16_t, ByteTag>;
using Shorts = hn::Vec<ShortTag>;
using Floats = hn::Vec<FloatTag>;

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
HWY_INLINE Bytes encode(Shorts values, Floats multiplier) {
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

/// Of a vector of codes' worth of values.
HWY_INLINE Bytes encode_by_multiplying(const std::byte* from, float multiplier) {
  const Floats all = hn::Set(FloatTag(), multiplier);
  return hn::ConcatEven(ByteTag(), encode(load(ShortTag(), from + hn::Lanes(ByteTag())), all),
                        encode(load(ShortTag(), from), all));
}

/// The magnitudes' codes by an E4m3Lut, with a sign of their own.
HWY_INLINE hn::Vec<SignedTag> look_up(Shorts values, Bytes offsets, Shorts base) {
  const Shorts index = hn::And(hn::ShiftRight<3>(values), hn::Set(ShortTag(), 15));
  const Shorts sum = hn::Add(hn::Add(magnitudes(values), base), hn::TableLookupBytes(offsets, index));
  return hn::ShiftRight<4>(hn::BitCast(SignedTag(), sum));
}

/// The same by an E4m3Lut, in under half the instructions, unless some code is too small for that.
HWY_INLINE Bytes encode_vector(const std::byte* from, float multiplier, Bytes offsets, Shorts base) {
  const Shorts first = load(ShortTag(), from);
  const Shorts second = load(ShortTag(), from + hn::Lanes(ByteTag()));
  const auto low = look_up(first, offsets, base);
  const auto high = look_up(second, offsets, base);
#if HWY_TARGET == HWY_AVX2
  // Highway has no way to narrow two vectors at once with saturation, which brings the signs along for little.
  const __m256i codes = _mm256_packs_epi16(low.raw, high.raw);
  if (HWY_LIKELY(_mm256_movemask_epi8(_mm256_subs_epi8(codes, _mm256_set1_epi8(E4m3Lut::kLeastCode))) == 0)) {
    const __m256i signs = _mm256_and_si256(_mm256_packs_epi16(first.raw, second.raw), _mm256_set1_epi8(-0x80));
    return {_mm256_permute4x64_epi64(_mm256_or_si256(codes, signs), 0xd8)};
  }
#else
  if (HWY_LIKELY(hn::AllFalse(SignedTag(), hn::Lt(hn::Min(low, high), hn::Set(SignedTag(), E4m3Lut::kLeastCode))))) {
    const Bytes codes = hn::ConcatEven(ByteTag(), hn::BitCast(ByteTag(), high), hn::BitCast(ByteTag(), low));
    const Bytes signs = hn::ConcatOdd(ByteTag(), hn::BitCast(ByteTag(), second), hn::BitCast(ByteTag(), first));
    return hn::OrAnd(codes, signs, hn::Set(ByteTag(), 0x80));
  }
#endif
  return encode_by_multiplying(from, multiplier);
}

/// For `count` values of one block. The codes go both to `to` and to `kept`.
template <bool kStreaming>
HWY_INLINE void encode_run(const std::byte* from, std::int64_t count, float multiplier, std::uint8_t* to,
                           std::uint8_t* kept, std::int64_t lead, std::int64_t lead_to) {
  const std::int64_t lanes = hn::Lanes(ByteTag());
  const E4m3Lut lut = E4m3Lut::of(multiplier);
  const Bytes offsets = hn::LoadDup128(ByteTag(), lut.offsets);
  // Each lane's upper byte looks up the first offset, which this takes off again.
  const Shorts base = hn::Set(ShortTag(), static_cast<std::uint16_t>(lut.base - (lut.offsets[0] << 8)));
  const std::int64_t in_vectors = count / lanes * lanes;
  for (std::int64_t done = 0; done < in_vectors; done += lanes) {
    const std::byte* at = from + done * kValueBytes;
    for (std::int64_t ahead = 0; ahead < lanes; ahead += kLineValues) prefetch(at + ahead * kValueBytes, lead);
    if (!kStreaming) prefetch(reinterpret_cast<std::byte*>(to + done), lead_to);
    const Bytes codes = encode_vector(at, multiplier, offsets, base);
    kStreaming ? hn::Stream(codes, ByteTag(), to + done) : hn::StoreU(codes, ByteTag(), to + done);
    hn::StoreU(codes, ByteTag(), kept + done);
  }
  for (std::int64_t done = in_vectors; done < count; ++done) {
    to[done] = kept[done] = fp8::encode(fp8::from_bf16(load_one(from + done * kValueBytes)) * multiplier);
  }
}

/// If `kWhole`, the rows are whole blocks.
template <bool kStreaming, bool kWhole>
void encode_tile(const Tile values, const float* multipliers, const Tile to, CopyDigester& digester) {
  const std::int64_t width = values.rect.columns.size();
  const std::int64_t lead = lead_of(values);
  const std::int64_t lead_to = lead_of(to);
  // The digester could not read what is streamed back from the target.
  alignas(kLine) std::array<std::uint8_t, kDigestedCodes + fp8::kBlock> kept;  // NOLINT(*-member-init)
  std::int64_t filled = 0;
  const auto show = [&] { digester.add_packed(reinterpret_cast<std::byte*>(kept.data()), std::exchange(filled, 0)); };
  for (std::int64_t row = values.rect.rows.begin; row < values.rect.rows.end; ++row) {
    const std::byte* from = values.row(row);
    auto* codes = reinterpret_cast<std::uint8_t*>(to.row(row));
    const float* multiplier = multipliers;
    for (std::int64_t column = 0; column < width;) {
      const std::int64_t in_block = (values.rect.columns.begin + column) % fp8::kBlock;
      const std::int64_t count = kWhole ? fp8::kBlock : std::min(fp8::kBlock - in_block, width - column);
      encode_run<kStreaming>(from + column * kValueBytes, count, *multiplier++, codes + column, &kept[filled], lead,
                             lead_to);
      column += count;
      filled += count;
      if (filled >= kDigestedCodes) show();
    }
  }
  show();
}

/// For `kRows` rows from `from` on. Reading several at once keeps more of the memory busy.
template <int kRows>
HWY_INLINE void raise_by_rows(const std::byte* from, std::int64_t stride, std::int64_t columns, std::int64_t lead,
                              std::uint16_t* largest) {
  const std::int64_t lanes = hn::Lanes(ShortTag());
  std::int64_t column = 0;
  while (column + kLineValues <= columns) {
    for (int row = 0; row < kRows; ++row) prefetch(from + row * stride + column * kValueBytes, lead);
    for (std::int64_t done = 0; done < kLineValues; done += lanes, column += lanes) {
      // Signed, since older CPUs compare only those.
      auto* at = reinterpret_cast<std::int16_t*>(largest + column);
      auto most = hn::LoadU(SignedTag(), at);
      for (int row = 0; row < kRows; ++row) {
        most = hn::Max(
            most, hn::BitCast(SignedTag(), magnitudes(load(ShortTag(), from + row * stride + column * kValueBytes))));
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

void encode_rows(const Tile& values, const float* multipliers, const Tile& to, Stores stores, CopyDigester& digester) {
  const Interval columns = values.rect.columns;
  if (columns.begin % fp8::kBlock != 0 || columns.end % fp8::kBlock != 0) {
    return encode_tile<false, false>(values, multipliers, to, digester);
  }
  if (stores == Stores::streaming && (reinterpret_cast<std::uintptr_t>(to.first) | to.stride) % kLine == 0) {
    return encode_tile<true, true>(values, multipliers, to, digester);
  }
  encode_tile<false, true>(values, multipliers, to, digester);
}

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reshard {
namespace {

HWY_EXPORT(raise_columns);
HWY_EXPORT(encode_rows);

}  // namespace

void raise_to_column_maxima(const Tile& values, std::uint16_t* largest) {
  HWY_DYNAMIC_DISPATCH(raise_columns)(values, largest);
}

void encode_row_of_blocks(const Tile& values, const float* multipliers, const Tile& to, Stores stores,
                          CopyDigester& digester) {
  HWY_DYNAMIC_DISPATCH(encode_rows)(values, multipliers, to, stores, digester);
}

}  // namespace reshard
#endif
