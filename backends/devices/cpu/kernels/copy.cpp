#include "backends/devices/cpu/kernels/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/devices/cpu/copy_digester.h"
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

template <std::size_t kSize>
void move_elements(const std::byte* from, std::int64_t from_stride, std::byte* to, std::int64_t to_stride,
                   std::int64_t count) {
  for (std::int64_t index = 0; index < count; ++index)
    std::memcpy(to + index * to_stride, from + index * from_stride, kSize);
}

auto element_mover(std::int64_t size) {
  return size == 1 ? move_elements<1> : size == 2 ? move_elements<2> : size == 4 ? move_elements<4> : move_elements<8>;
}

/// Elements that lie apart, as in a transposed view. Goes tile by tile, so that a line is used up while
/// it is in the cache. Returns whether an element has overflowed.
bool copy_scattered(const Copy& copy, const std::byte* from, std::byte* to) {
  constexpr std::int32_t kTile = 128;
  const std::int64_t from_size = size_of(copy.from.dtype);
  const std::int64_t to_size = size_of(copy.to.dtype);
  std::array<std::byte, kTile * sizeof(double)> gathered{};
  std::array<std::byte, kTile * sizeof(double)> converted{};
  Copy dense{copy.from, copy.to};
  dense.from.column_stride = from_size;
  dense.to.column_stride = to_size;
  bool has_overflowed = false;
  for (std::int64_t column = 0; column < copy.columns; column += kTile) {
    dense.columns = static_cast<std::int32_t>(std::min<std::int64_t>(kTile, copy.columns - column));
    for (std::int64_t row = 0; row < copy.rows; ++row) {
      element_mover(from_size)(from + row * copy.from.row_stride + column * copy.from.column_stride,
                               copy.from.column_stride, gathered.data(), from_size, dense.columns);
      has_overflowed |= run_copy(dense, gathered.data(), converted.data(), Stores::cached).has_value();
      element_mover(to_size)(converted.data(), to_size, to + row * copy.to.row_stride + column * copy.to.column_stride,
                             copy.to.column_stride, dense.columns);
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

/// Digests a copy in a pass of its own, which goes along the tensor's rows however the copy does.
void digest_apart(Copy copy, const std::byte* from, DigestAccumulator& accumulator, Prefetcher& ahead) {
  constexpr std::int64_t kStretch = 512;
  if (copy.place.column_stride != 1 && copy.place.row_stride == 1 && copy.place.partial_stride == 0) {
    std::swap(copy.rows, copy.columns);
    std::swap(copy.from.row_stride, copy.from.column_stride);
    std::swap(copy.place.row_stride, copy.place.column_stride);
  }
  CopyDigester digester(copy, accumulator);
  const std::int64_t size = copy.to.column_stride = size_of(copy.to.dtype);
  const bool as_it_lies = from != nullptr && copy.from.dtype == copy.to.dtype && copy.from.column_stride == size;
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
  const std::int64_t to_size = size_of(copy.to.dtype);
  std::optional<Overflow> overflow;
  if (to == nullptr) {
    // Nothing is written.
  } else if (from == nullptr) {
    // Padding is one run.
    std::memset(to, 0, copy.columns * to_size);
  } else if (copy.from.column_stride == size_of(copy.from.dtype) && copy.to.column_stride == to_size) {
    CopyDigester digester(copy, accumulator);
    if (HWY_DYNAMIC_DISPATCH(copy_rows)(copy, from, to, stores, ahead, digester)) return find_overflow(copy, from);
    return std::nullopt;
  } else if (copy_scattered(copy, from, to)) {
    overflow = find_overflow(copy, from);
  }
  if (accumulator.has_partials() && copy.place.partial != Copy::Place::kNoPartial)
    digest_apart(copy, from, accumulator, ahead);
  return overflow;
}

void flush_streaming_stores() { hwy::FlushStream(); }

}  // namespace reshard
#endif
