#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "interface/device.h"

namespace reshard {

/// Whether the first two copies read the left and the right part of the same rows. Those are run together.
[[nodiscard]] bool starts_with_pair(std::span<const Copy> copies);

/// Draws what a batch will read into the cache, some way ahead of the copying and across rows and copies,
/// which a CPU's own prefetcher cannot foresee. The kernels simply go in order.
class Prefetcher {
 public:
  static constexpr std::size_t kMaxStreams = 8;

  /// How a kind of CPU reads memory fastest.
  struct Style {
    std::size_t streams = 1;  ///< Pages that take turns.
    std::int64_t lead = 0;    ///< In bytes.
    bool to_first_level = false;

    [[nodiscard]] static Style for_this_cpu();
  };

  /// Fetches nothing.
  Prefetcher() = default;
  /// Fetches the start of `batch`, which must outlive it.
  explicit Prefetcher(const Batch& batch, const Style& style = Style::for_this_cpu());

  /// The copying is about to read `bytes` more.
  void advance(std::size_t bytes) {
    owed_ += static_cast<std::int64_t>(bytes);
    while (owed_ > 0) fetch();
  }

 private:
  static constexpr std::int64_t kLine = 64;
  static constexpr std::int64_t kStep = 2 * kLine;  // Memory is read in aligned pairs of lines.

  /// Addresses within one page, in whole steps. They are numbers, since they may reach past a buffer's ends.
  struct Stream {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
  };

  /// Source rows that are still to be dealt to the streams.
  struct Rows {
    const std::byte* first = nullptr;
    std::int64_t count = 0;
    std::int64_t bytes = 0;
    std::int64_t stride = 0;
    std::int64_t dealt = 0;  // Of the first row.
  };

  /// Takes one step in each stream.
  void fetch() {
    if (offset_ == shortest_) refill();
    for (const Stream& stream : std::span(streams_).first(active_)) {
      const auto* address = reinterpret_cast<const std::byte*>(stream.begin + offset_);  // NOLINT(*-int-to-ptr)
      if (style_.to_first_level) {
        __builtin_prefetch(address, 0, 3);
        __builtin_prefetch(address + kLine, 0, 3);
      } else {
        __builtin_prefetch(address, 0, 2);
        __builtin_prefetch(address + kLine, 0, 2);
      }
    }
    offset_ += kStep;
    owed_ -= static_cast<std::int64_t>(active_) * kStep;
  }

  /// Replaces the streams that have ended.
  void refill();
  [[nodiscard]] Stream next_page();
  [[nodiscard]] Rows next_rows();

  const Batch* batch_ = nullptr;
  Style style_;
  std::span<const Copy> copies_;
  Rows rows_;
  std::array<Stream, kMaxStreams> streams_;
  std::size_t active_ = 0;
  std::uintptr_t offset_ = 0;    // How far every stream has come,
  std::uintptr_t shortest_ = 0;  // and where the first will end.
  std::int64_t owed_ = 0;
};

}  // namespace reshard
