#include "resharder/cpu/kernels.h"

#include <algorithm>
#include <cstring>
#include <utility>

// One lane cannot hold two halves of a word, so the portable fallback emulates 128 bits instead.
#define HWY_BROKEN_EMU128 0

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "resharder/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include "resharder/cpu/casts-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace reshard::HWY_NAMESPACE {
namespace {

// How much is written between two calls on the prefetcher.
constexpr std::size_t kBlock = 16 * kLine;
// Below this, the partial lines at a run's ends cost more than streaming saves.
constexpr std::size_t kMinStreamedBytes = 1024;
constexpr std::size_t kHalfLine = kLine / 2;
// Short rows are gathered so many bytes at a time.
constexpr std::size_t kStageBytes = 4096;

/// Rows of a source. It is passed by value, since a store of bytes may change anything behind a reference.
struct Rows {
  const std::byte* first;
  std::int64_t count;
  std::size_t bytes;  // Of each, once converted.
  std::int64_t stride;

  /// For short rows, which read `input_bytes` each. Prefetches a block at a time, to keep the inner loop bare.
  template <class Visit>
  HWY_INLINE void for_each(Prefetcher& ahead, std::size_t input_bytes, Visit visit) const {
    const std::int64_t per_block = kBlock / bytes;
    for (std::int64_t row = 0; row < count;) {
      const std::int64_t end = std::min(count, row + per_block);
      ahead.advance(input_bytes * (end - row));
      for (; row < end; ++row) visit(first + row * stride);
    }
  }
};

std::size_t bytes_to_line(const std::byte* address) { return -reinterpret_cast<std::uintptr_t>(address) % kLine; }

/// Short rows of whole half lines that lie end to end in the target. The CPU joins the halves as they are written.
HWY_INLINE void stream_half_lines(const Rows rows, std::byte* to, Prefetcher& ahead) {
  const hn::CappedTag<std::uint8_t, kHalfLine> tag;
  rows.for_each(ahead, rows.bytes, [&](const std::byte* from) HWY_ATTR {
    for (std::size_t at = 0; at < rows.bytes; at += hn::Lanes(tag), to += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, reinterpret_cast<const std::uint8_t*>(from + at)), tag,
                 reinterpret_cast<std::uint8_t*>(to));
    }
  });
}

template <class Conversion>
struct Kernel {
  static constexpr std::size_t kFrom = Conversion::kFrom;
  static constexpr std::size_t kTo = Conversion::kTo;

  /// The source bytes behind so many bytes of output.
  static constexpr std::size_t input(std::size_t output) { return output / kTo * kFrom; }

  /// Writes `bytes` bytes through the cache.
  static HWY_INLINE void short_run(const std::byte* from, std::byte* to, std::size_t bytes) {
    const std::size_t vector = hn::Lanes(ByteTag());
    const auto put = [](Bytes value, std::byte* at)
                         HWY_ATTR { hn::StoreU(value, ByteTag(), reinterpret_cast<std::uint8_t*>(at)); };
    if (bytes >= vector) {
      for (std::size_t at = 0; at + vector < bytes; at += vector) put(Conversion::next(from + input(at)), to + at);
      put(Conversion::next(from + input(bytes - vector)), to + bytes - vector);
    } else if constexpr (std::is_same_v<Conversion, Unchanged>) {
      std::memcpy(to, from, bytes);
    } else if (bytes > 0) {
      std::array<std::byte, input(kLine)> before{};
      std::array<std::byte, kLine> after{};
      std::memcpy(before.data(), from, input(bytes));
      put(Conversion::next(before.data()), after.data());
      std::memcpy(to, after.data(), bytes);
    }
  }

  template <bool kStreaming>
  static HWY_INLINE void line(const std::byte* from, std::byte* to) {
    for (std::size_t at = 0; at < kLine; at += hn::Lanes(ByteTag())) {
      const Bytes value = Conversion::next(from + input(at));
      if constexpr (kStreaming) {
        hn::Stream(value, ByteTag(), reinterpret_cast<std::uint8_t*>(to + at));
      } else {
        hn::StoreU(value, ByteTag(), reinterpret_cast<std::uint8_t*>(to + at));
      }
    }
  }

  /// Writes `bytes` bytes, a multiple of a line, to the start of one.
  template <bool kStreaming>
  static HWY_INLINE void lines(const std::byte* from, std::byte* to, std::size_t bytes, Prefetcher& ahead) {
    std::size_t done = 0;
    for (; bytes - done >= kBlock; done += kBlock) {
      ahead.advance(input(kBlock));
      for (std::size_t at = done; at < done + kBlock; at += kLine) line<kStreaming>(from + input(at), to + at);
    }
    ahead.advance(input(bytes - done));
    for (; done < bytes; done += kLine) line<kStreaming>(from + input(done), to + done);
  }

  static void run(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores, Prefetcher& ahead) {
    const std::size_t head = bytes_to_line(to);
    if (head % kTo != 0) {
      ahead.advance(input(bytes));
      return short_run(from, to, bytes);
    }
    const std::size_t body = (bytes - head) / kLine * kLine;
    ahead.advance(input(bytes - body));
    short_run(from, to, head);
    if (stores == Stores::streaming) {
      lines<true>(from + input(head), to + head, body, ahead);
    } else {
      lines<false>(from + input(head), to + head, body, ahead);
    }
    short_run(from + input(head + body), to + head + body, bytes - head - body);
  }

  /// Short rows, through the cache.
  static HWY_INLINE void short_rows(const Rows rows, std::byte* to, std::int64_t to_stride, Prefetcher& ahead) {
    std::int64_t offset = 0;
    rows.for_each(ahead, input(rows.bytes), [&](const std::byte* from) HWY_ATTR {
      short_run(from, to + offset, rows.bytes);
      offset += to_stride;
    });
  }

  /// Short rows that lie end to end in the target: gathers them in the cache, then streams whole lines.
  static void gather_rows(const Rows rows, std::byte* to, Prefetcher& ahead) {
    alignas(kLine) std::array<std::byte, kStageBytes + kLine> stage;
    const std::int64_t per_stage = kStageBytes / rows.bytes;
    // The stage is kept in step with the target's lines. Its first `skipped` bytes are not ours to write.
    std::size_t skipped = (kLine - bytes_to_line(to)) % kLine;
    std::size_t filled = skipped;
    for (std::int64_t row = 0; row < rows.count; row += per_stage) {
      const Rows some{rows.first + row * rows.stride, std::min(per_stage, rows.count - row), rows.bytes, rows.stride};
      short_rows(some, stage.data() + filled, some.bytes, ahead);
      filled += some.count * some.bytes;
      const std::size_t whole = filled / kLine * kLine;
      if (whole == 0) continue;
      Kernel<Unchanged>::flush(stage.data() + skipped, to, whole - skipped);
      to += whole - skipped;
      filled -= whole;
      if (filled > 0) std::memcpy(stage.data(), stage.data() + whole, kLine);
      skipped = 0;
    }
    Kernel<Unchanged>::flush(stage.data() + skipped, to, filled - skipped);
  }

  static HWY_INLINE void flush(const std::byte* from, std::byte* to, std::size_t bytes) {
    std::size_t at = std::min(bytes, bytes_to_line(to));
    if (at > 0) std::memcpy(to, from, at);
    for (; at + kLine <= bytes; at += kLine) line<true>(from + at, to + at);
    if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
  }

  static void rows(const Copy& copy, const std::byte* from, std::byte* to, Stores stores, Prefetcher& ahead) {
    const Rows rows{from, copy.rows, static_cast<std::size_t>(copy.columns * copy.to.column_stride),
                    copy.from.row_stride};
    if (rows.bytes >= kMinStreamedBytes) {
      for (std::int64_t row = 0; row < rows.count; ++row) {
        run(from + row * rows.stride, to + row * copy.to.row_stride, rows.bytes, stores, ahead);
      }
    } else if (stores == Stores::cached || rows.count * rows.bytes < kMinStreamedBytes ||
               std::cmp_not_equal(copy.to.row_stride, rows.bytes)) {
      if (rows.bytes > 0) short_rows(rows, to, copy.to.row_stride, ahead);
    } else if (std::is_same_v<Conversion, Unchanged> && rows.bytes % kHalfLine == 0 &&
               bytes_to_line(to) % kHalfLine == 0) {
      stream_half_lines(rows, to, ahead);
    } else {
      gather_rows(rows, to, ahead);
    }
  }
};

template <class From>
void cast_rows(const Copy& copy, const std::byte* from, std::byte* to, Stores stores, Prefetcher& ahead) {
  if constexpr (!std::is_same_v<From, F32>) {
    if (copy.to.dtype == DType::f32) return Kernel<Cast<From, F32>>::rows(copy, from, to, stores, ahead);
  }
  if constexpr (!std::is_same_v<From, BF16>) {
    if (copy.to.dtype == DType::bf16) return Kernel<Cast<From, BF16>>::rows(copy, from, to, stores, ahead);
  }
  if constexpr (!std::is_same_v<From, F16>) {
    if (copy.to.dtype == DType::f16) return Kernel<Cast<From, F16>>::rows(copy, from, to, stores, ahead);
  }
}

}  // namespace

/// Runs a copy whose rows have no gaps within them, on either side.
void copy_rows(const Copy& copy, const std::byte* from, std::byte* to, Stores stores, Prefetcher& ahead) {
  if (copy.from.dtype == copy.to.dtype) return Kernel<Unchanged>::rows(copy, from, to, stores, ahead);
  if (copy.from.dtype == DType::f32) return cast_rows<F32>(copy, from, to, stores, ahead);
  if (copy.from.dtype == DType::bf16) return cast_rows<BF16>(copy, from, to, stores, ahead);
  return cast_rows<F16>(copy, from, to, stores, ahead);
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
/// it is in the cache.
void copy_scattered(const Copy& copy, const std::byte* from, std::byte* to) {
  constexpr std::int32_t kTile = 128;
  const std::int64_t from_size = size_of(copy.from.dtype);
  const std::int64_t to_size = size_of(copy.to.dtype);
  std::array<std::byte, kTile * sizeof(double)> gathered{};
  std::array<std::byte, kTile * sizeof(double)> converted{};
  Copy dense{copy.from, copy.to};
  dense.from.column_stride = from_size;
  dense.to.column_stride = to_size;
  for (std::int64_t column = 0; column < copy.columns; column += kTile) {
    dense.columns = static_cast<std::int32_t>(std::min<std::int64_t>(kTile, copy.columns - column));
    for (std::int64_t row = 0; row < copy.rows; ++row) {
      element_mover(from_size)(from + row * copy.from.row_stride + column * copy.from.column_stride,
                               copy.from.column_stride, gathered.data(), from_size, dense.columns);
      run_copy(dense, gathered.data(), converted.data(), Stores::cached);
      element_mover(to_size)(converted.data(), to_size, to + row * copy.to.row_stride + column * copy.to.column_stride,
                             copy.to.column_stride, dense.columns);
    }
  }
}

}  // namespace

void run_copy(const Copy& copy, const std::byte* from, std::byte* to, Stores stores, Prefetcher& ahead) {
  const std::int64_t to_size = size_of(copy.to.dtype);
  if (from == nullptr) {
    // Padding is one run.
    std::memset(to, 0, copy.columns * to_size);
  } else if (copy.from.column_stride == size_of(copy.from.dtype) && copy.to.column_stride == to_size) {
    HWY_DYNAMIC_DISPATCH(copy_rows)(copy, from, to, stores, ahead);
  } else {
    copy_scattered(copy, from, to);
  }
}

void flush_streaming_stores() { hwy::FlushStream(); }

}  // namespace reshard
#endif
