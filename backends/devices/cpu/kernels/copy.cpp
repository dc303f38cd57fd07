#include "backends/devices/cpu/kernels/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/devices/cpu/copy_digester.h"
#include "backends/devices/cpu/kernels/rearrange.h"
#include "interface/digest.h"

// One lane cannot hold two halves of a word, so the portable fallback emulates 128 bits instead.
#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/devices/cpu/kernels/copy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include "backends/devices/cpu/kernels/casts-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {
namespace {

// How much is written between two calls on the prefetcher.
constexpr std::size_t kBlock = 16 * kLine;
// Short rows are shown to the digester after so many blocks.
constexpr int kBlocksPerDigest = 4;
// Below this, the partial lines at a run's ends cost more than streaming saves.
constexpr std::size_t kMinStreamedBytes = 1024;
constexpr std::size_t kHalfLine = kLine / 2;
// Short rows are gathered so many bytes at a time.
constexpr std::size_t kLineBufferBytes = 4096;

/// What keeps step with a copy.
struct CopyContext {
  Prefetcher& ahead;
  CopyDigester& digester;
  const std::byte* source;  // Of the copy's first element.
  bool& may_have_overflowed;
};

/// Rows of a source. It is passed by value, since a store of bytes may change anything behind a reference.
struct Rows {
  const std::byte* first;
  std::int64_t count;
  std::size_t bytes;  // Of each, once converted.
  std::int64_t stride;

  /// For short rows, which read `input_bytes` each. It prefetches a block at a time, and after some blocks tells
  /// `finish` their first row and their count, which keeps the inner loop bare.
  template <class Visit, class Finish>
  HWY_INLINE void for_each(Prefetcher& ahead, std::size_t input_bytes, Visit visit, Finish finish) const {
    const std::int64_t per_block = kBlock / bytes;
    for (std::int64_t row = 0; row < count;) {
      const std::int64_t begin = row;
      for (int block = 0; block < kBlocksPerDigest && row < count; ++block) {
        const std::int64_t end = std::min(count, row + per_block);
        ahead.advance(input_bytes * (end - row));
        for (; row < end; ++row) visit(first + row * stride);
      }
      finish(begin, row - begin);
    }
  }
};

std::size_t bytes_to_line(const std::byte* address) { return -reinterpret_cast<std::uintptr_t>(address) % kLine; }

/// Short rows of whole half lines that lie end to end in the target. The CPU joins the halves as they are written.
HWY_INLINE void stream_half_lines(const Rows rows, std::byte* to, const CopyContext context) {
  const hn::CappedTag<std::uint8_t, kHalfLine> tag;
  const auto stream = [&](const std::byte* from) HWY_ATTR {
    for (std::size_t at = 0; at < rows.bytes; at += hn::Lanes(tag), to += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, reinterpret_cast<const std::uint8_t*>(from + at)), tag,
                 reinterpret_cast<std::uint8_t*>(to));
    }
  };
  rows.for_each(context.ahead, rows.bytes, stream, [&](std::int64_t row, std::int64_t count) {
    context.digester.add_rows(rows.first + row * rows.stride, count, rows.stride);
  });
}

template <class Conversion>
struct Kernel {
  static constexpr std::size_t kFrom = Conversion::kFrom;
  static constexpr std::size_t kTo = Conversion::kTo;
  static constexpr bool kCasts = !std::is_same_v<Conversion, Unchanged>;

  /// The source bytes behind so many bytes of output.
  static constexpr std::size_t input(std::size_t output) { return output / kTo * kFrom; }

  static HWY_INLINE void note(const CopyContext context, Peaks peaks) {
    if (HWY_UNLIKELY(Conversion::may_have_overflowed(peaks))) context.may_have_overflowed = true;
  }

  /// Writes `bytes` bytes through the cache.
  static HWY_INLINE void short_run(const std::byte* from, std::byte* to, std::size_t bytes, Peaks& peaks) {
    const std::size_t vector = hn::Lanes(ByteTag());
    const auto put = [](Bytes value, std::byte* at)
                         HWY_ATTR { hn::StoreU(value, ByteTag(), reinterpret_cast<std::uint8_t*>(at)); };
    if (bytes >= vector) {
      for (std::size_t at = 0; at + vector < bytes; at += vector)
        put(Conversion::next(from + input(at), peaks), to + at);
      put(Conversion::next(from + input(bytes - vector), peaks), to + bytes - vector);
    } else if constexpr (!kCasts) {
      std::memcpy(to, from, bytes);
    } else if (bytes > 0) {
      std::array<std::byte, input(kLine)> before{};
      std::array<std::byte, kLine> after{};
      std::memcpy(before.data(), from, input(bytes));
      put(Conversion::next(before.data(), peaks), after.data());
      std::memcpy(to, after.data(), bytes);
    }
  }

  /// A cast that streams also leaves its result at `kept`, since the digester could not read it back from the target.
  template <bool kStreaming>
  static HWY_INLINE void line(const std::byte* from, std::byte* to, Peaks& peaks, std::byte* kept = nullptr) {
    for (std::size_t at = 0; at < kLine; at += hn::Lanes(ByteTag())) {
      const Bytes value = Conversion::next(from + input(at), peaks);
      if constexpr (kStreaming) {
        hn::Stream(value, ByteTag(), reinterpret_cast<std::uint8_t*>(to + at));
        if constexpr (kCasts) hn::Store(value, ByteTag(), reinterpret_cast<std::uint8_t*>(kept + at));
      } else {
        hn::StoreU(value, ByteTag(), reinterpret_cast<std::uint8_t*>(to + at));
      }
    }
  }

  /// Shows the digester `bytes` of `output`, which were made from `from`.
  static HWY_INLINE void show(const CopyContext context, const std::byte* from, const std::byte* output,
                              std::size_t bytes) {
    if (context.digester.is_idle()) return;
    kCasts ? context.digester.add(output, bytes) : context.digester.follow(context.source, from + bytes);
  }

  /// Writes `bytes` bytes, a multiple of a line, to the start of one.
  template <bool kStreaming>
  static HWY_INLINE void lines(const std::byte* from, std::byte* to, std::size_t bytes, const CopyContext context) {
    alignas(kLine) std::array<std::byte, kBlock> kept;
    for (std::size_t done = 0; done < bytes; done += kBlock) {
      const std::size_t block = std::min(kBlock, bytes - done);
      context.ahead.advance(input(block));
      Peaks peaks = hn::Zero(PeakTag());
      for (std::size_t at = 0; at < block; at += kLine) {
        line<kStreaming>(from + input(done + at), to + done + at, peaks, kept.data() + at);
      }
      note(context, peaks);
      show(context, from + input(done), kStreaming ? kept.data() : to + done, block);
    }
  }

  static void run(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores, const CopyContext context) {
    const auto through_cache = [&](std::size_t at, std::size_t count) HWY_ATTR {
      if (count == 0) return;
      context.ahead.advance(input(count));
      Peaks peaks = hn::Zero(PeakTag());
      short_run(from + input(at), to + at, count, peaks);
      note(context, peaks);
      show(context, from + input(at), to + at, count);
    };
    const std::size_t head = bytes_to_line(to);
    if (head % kTo != 0) return through_cache(0, bytes);
    const std::size_t body = (bytes - head) / kLine * kLine;
    through_cache(0, head);
    if (stores == Stores::streaming) {
      lines<true>(from + input(head), to + head, body, context);
    } else {
      lines<false>(from + input(head), to + head, body, context);
    }
    through_cache(head + body, bytes - head - body);
  }

  /// Short rows, through the cache.
  static HWY_INLINE void short_rows(const Rows rows, std::byte* to, std::int64_t to_stride, const CopyContext context) {
    std::int64_t offset = 0;
    Peaks peaks = hn::Zero(PeakTag());
    const auto write = [&](const std::byte* from) HWY_ATTR {
      short_run(from, to + offset, rows.bytes, peaks);
      offset += to_stride;
    };
    rows.for_each(context.ahead, input(rows.bytes), write, [&](std::int64_t row, std::int64_t count) {
      const std::int64_t stride = kCasts ? to_stride : rows.stride;
      context.digester.add_rows((kCasts ? to : rows.first) + row * stride, count, stride);
    });
    note(context, peaks);
  }

  /// Short rows that lie end to end in the target: gathers them in the cache, then streams whole lines.
  static void gather_rows(const Rows rows, std::byte* to, const CopyContext context) {
    alignas(kLine) std::array<std::byte, kLineBufferBytes + kLine> line_buffer;
    const std::int64_t per_buffer = kLineBufferBytes / rows.bytes;
    // The line buffer is kept in step with the target's lines. Its first `skipped` bytes are not ours to write.
    std::size_t skipped = (kLine - bytes_to_line(to)) % kLine;
    std::size_t filled = skipped;
    for (std::int64_t row = 0; row < rows.count; row += per_buffer) {
      const Rows some{rows.first + row * rows.stride, std::min(per_buffer, rows.count - row), rows.bytes, rows.stride};
      short_rows(some, line_buffer.data() + filled, some.bytes, context);
      filled += some.count * some.bytes;
      const std::size_t whole = filled / kLine * kLine;
      if (whole == 0) continue;
      Kernel<Unchanged>::flush(line_buffer.data() + skipped, to, whole - skipped);
      to += whole - skipped;
      filled -= whole;
      if (filled > 0) std::memcpy(line_buffer.data(), line_buffer.data() + whole, kLine);
      skipped = 0;
    }
    Kernel<Unchanged>::flush(line_buffer.data() + skipped, to, filled - skipped);
  }

  static HWY_INLINE void flush(const std::byte* from, std::byte* to, std::size_t bytes) {
    std::size_t at = std::min(bytes, bytes_to_line(to));
    if (at > 0) std::memcpy(to, from, at);
    Peaks unused = hn::Zero(PeakTag());
    for (; at + kLine <= bytes; at += kLine) line<true>(from + at, to + at, unused);
    if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
  }

  static void rows(const Copy& copy, std::byte* to, Stores stores, const CopyContext context) {
    Rows rows{context.source, copy.rows, static_cast<std::size_t>(copy.columns * copy.to.column_stride),
              copy.from.row_stride};
    const bool gapless_target = std::cmp_equal(copy.to.row_stride, rows.bytes);
    if (!kCasts && gapless_target && rows.stride == copy.to.row_stride &&
        rows.count * rows.bytes >= kMinStreamedBytes) {
      // Only their places in the tensor keep these rows apart.
      rows = {rows.first, 1, rows.count * rows.bytes, 0};
    }
    if (rows.bytes >= kMinStreamedBytes) {
      for (std::int64_t row = 0; row < rows.count; ++row) {
        run(rows.first + row * rows.stride, to + row * copy.to.row_stride, rows.bytes, stores, context);
      }
    } else if (stores == Stores::cached || rows.count * rows.bytes < kMinStreamedBytes || !gapless_target) {
      if (rows.bytes > 0) short_rows(rows, to, copy.to.row_stride, context);
    } else if (!kCasts && rows.bytes % kHalfLine == 0 && bytes_to_line(to) % kHalfLine == 0) {
      stream_half_lines(rows, to, context);
    } else {
      gather_rows(rows, to, context);
    }
  }
};

template <class From>
void cast_rows(const Copy& copy, std::byte* to, Stores stores, const CopyContext context) {
  if constexpr (!std::is_same_v<From, F32>) {
    if (copy.to.dtype == DType::f32) return Kernel<Cast<From, F32>>::rows(copy, to, stores, context);
  }
  if constexpr (!std::is_same_v<From, BF16>) {
    if (copy.to.dtype == DType::bf16) return Kernel<Cast<From, BF16>>::rows(copy, to, stores, context);
  }
  if constexpr (!std::is_same_v<From, F16>) {
    if (copy.to.dtype == DType::f16) return Kernel<Cast<From, F16>>::rows(copy, to, stores, context);
  }
}

}  // namespace

/// Runs a copy whose rows have no gaps within them, on either side. Returns whether an element may have overflowed.
bool copy_rows(const Copy& copy, const std::byte* from, std::byte* to, Stores stores, Prefetcher& ahead,
               CopyDigester& digester) {
  bool may_have_overflowed = false;
  const CopyContext context{ahead, digester, from, may_have_overflowed};
  if (copy.from.dtype == copy.to.dtype) {
    Kernel<Unchanged>::rows(copy, to, stores, context);
  } else if (copy.from.dtype == DType::f32) {
    cast_rows<F32>(copy, to, stores, context);
  } else if (copy.from.dtype == DType::bf16) {
    cast_rows<BF16>(copy, to, stores, context);
  } else {
    cast_rows<F16>(copy, to, stores, context);
  }
  return may_have_overflowed;
}

}  // namespace reshard::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reshard {
namespace {

HWY_EXPORT(copy_rows);

bool has_gapless_rows(const Copy::End& end) { return end.column_stride == size_of(end.dtype); }

/// Whether the tensor's rows run down the copy's columns, so that its digest is quicker to take that way. For a copy
/// with no digest, the same of its source, if that has gaps to close before it can be transposed.
bool is_better_transposed(const Copy& copy) {
  if (copy.rows == 1 || copy.place.partial_stride != 0) return false;
  if (copy.place.partial == Copy::Place::kNoPartial) {
    return copy.from.row_stride == 2 * size_of(copy.from.dtype) && copy.from.column_stride > copy.from.row_stride;
  }
  return copy.place.column_stride > 2 && (copy.place.row_stride == 1 || copy.place.row_stride == 2);
}

/// The same elements, with rows for columns.
Copy transposed(Copy copy) {
  std::swap(copy.rows, copy.columns);
  std::swap(copy.from.row_stride, copy.from.column_stride);
  std::swap(copy.to.row_stride, copy.to.column_stride);
  std::swap(copy.place.row_stride, copy.place.column_stride);
  return copy;
}

/// For elements that lie apart, as in a transposed view. Each tile is gathered in the cache, cast and digested there,
/// and put in its place, unless `to` is null. Returns whether an element has overflowed.
bool copy_in_tiles(const Copy& copy, const std::byte* from, std::byte* to, DigestAccumulator& accumulator) {
  constexpr std::int64_t kTileBytes = 32 << 10;
  // Enough for a transposed tile to use up the lines that it touches.
  constexpr std::int64_t kTileRows = 64;
  alignas(64) std::array<std::byte, kTileBytes> gathered;
  alignas(64) std::array<std::byte, kTileBytes> converted;
  const bool casts = copy.from.dtype != copy.to.dtype;
  std::byte* const ready = casts ? converted.data() : gathered.data();
  const std::int64_t height = std::min<std::int64_t>(copy.rows, kTileRows);
  const std::int64_t width = kTileBytes / std::max(size_of(copy.from.dtype), size_of(copy.to.dtype)) / height;
  bool has_overflowed = false;
  for (std::int64_t column = 0; column < copy.columns; column += width) {
    for (std::int64_t row = 0; row < copy.rows; row += height) {
      const Copy tile = copy.some_rows(row, std::min(height, copy.rows - row))
                            .some_columns(column, std::min(width, copy.columns - column));
      const auto packed = [&](DType dtype) {
        return Copy::End{0, tile.columns * size_of(dtype), size_of(dtype), 0, dtype};
      };
      const auto step = [&](const Copy::End& start, const Copy::End& end) {
        return Copy{start, end, tile.rows, tile.columns};
      };
      const Copy::End before = packed(copy.from.dtype);
      const Copy::End after = packed(copy.to.dtype);
      rearrange(step(tile.from, before), from + (tile.from.offset - copy.from.offset), gathered.data());
      if (casts) has_overflowed |= run_copy(step(before, after), gathered.data(), ready, Stores::cached).has_value();
      CopyDigester(tile, accumulator).add_rows(ready, tile.rows, after.row_stride);
      if (to != nullptr) rearrange(step(after, tile.to), ready, to + (tile.to.offset - copy.to.offset));
    }
  }
  return has_overflowed;
}

/// The kernels see only that they wrote an infinity or a NaN, and the source may have had that already.
std::optional<Overflow> find_overflow(const Copy& copy, const std::byte* from) {
  const std::int64_t size = size_of(copy.from.dtype);
  for (std::int64_t row = 0; row < copy.rows; ++row) {
    for (std::int64_t column = 0; column < copy.columns; ++column) {
      const std::int64_t offset = row * copy.from.row_stride + column * copy.from.column_stride;
      std::uint32_t bits = 0;
      size == 2 ? std::memcpy(&bits, from + offset, 2) : std::memcpy(&bits, from + offset, 4);
      if (!overflows(digest::word_of(copy.from.dtype, bits), copy.to.dtype)) continue;
      return Overflow{copy.from.buffer, copy.from.offset + offset, copy.to.dtype};
    }
  }
  return std::nullopt;
}

/// Digests zeros, or rows that have no gaps within them, without writing them anywhere.
void digest_rows(Copy copy, const std::byte* from, DigestAccumulator& accumulator, Prefetcher& ahead) {
  constexpr std::int64_t kStretch = 512;
  CopyDigester digester(copy, accumulator);
  if (digester.is_idle()) return;
  const std::int64_t size = copy.to.column_stride = size_of(copy.to.dtype);
  const bool as_it_lies = from != nullptr && copy.from.dtype == copy.to.dtype;
  std::array<std::byte, kStretch * sizeof(double)> converted;
  for (std::int64_t row = 0; row < copy.rows; ++row) {
    for (std::int64_t column = 0; column < copy.columns; column += kStretch) {
      const Copy part = copy.some_rows(row, 1).some_columns(column, std::min(kStretch, copy.columns - column));
      const std::byte* source = from == nullptr ? nullptr : from + (part.from.offset - copy.from.offset);
      ahead.advance(part.columns * size_of(copy.from.dtype));
      if (!as_it_lies) run_copy(part, source, converted.data(), Stores::cached);
      digester.add(as_it_lies ? source : converted.data(), part.columns * size);
    }
  }
}

}  // namespace

std::optional<Overflow> run_copy(const Copy& copy, const std::byte* from, std::byte* to, Stores stores,
                                 Prefetcher& ahead, DigestAccumulator& accumulator) {
  // Padding is one run.
  if (from == nullptr && to != nullptr) std::memset(to, 0, copy.columns * size_of(copy.to.dtype));
  const bool transposes = is_better_transposed(copy);
  const bool reads_rows = has_gapless_rows(copy.from) && !transposes;
  bool may_have_overflowed = false;
  if (from == nullptr || (reads_rows && to == nullptr)) {
    digest_rows(copy, from, accumulator, ahead);
  } else if (reads_rows && has_gapless_rows(copy.to)) {
    CopyDigester digester(copy, accumulator);
    may_have_overflowed = HWY_DYNAMIC_DISPATCH(copy_rows)(copy, from, to, stores, ahead, digester);
  } else {
    may_have_overflowed = copy_in_tiles(transposes ? transposed(copy) : copy, from, to, accumulator);
  }
  return may_have_overflowed && to != nullptr ? find_overflow(copy, from) : std::nullopt;
}

void flush_streaming_stores() { hwy::FlushStream(); }

}  // namespace reshard
#endif
