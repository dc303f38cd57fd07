#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>

#include <reshard/digest.h>
#include <reshard/dtype.h>

#include "interface/readable_source.h"

namespace reshard {

/// What has been written of one tensor, or of some part of it.
struct Tally {
  std::uint64_t key = 0;  ///< The tensor's; see interface/digest.h.
  Digest digest = {};
  std::int64_t elements = 0;
};

/// One strided copy-and-cast of `rows` x `columns` elements. It names buffers by number, so a table of
/// these outlives any change of address.
struct Copy {
  static constexpr std::int32_t kBucket = -1;   ///< The batch's bucket.
  static constexpr std::int32_t kZeros = -2;    ///< As a source: zeros.
  static constexpr std::int32_t kNowhere = -3;  ///< As a target: nothing is written, but all is tallied, as `to.dtype`.

  /// All in bytes.
  struct End {
    std::int64_t offset = 0;
    std::int64_t row_stride = 0;
    std::int64_t column_stride = 0;
    std::int32_t buffer = 0;
    DType dtype = DType::u8;
  };

  /// Where the elements lie in their tensor, numbered row-major, and which tally each row adds to.
  struct Place {
    static constexpr std::int32_t kNoTally = -1;

    std::int64_t position = 0;
    std::int64_t row_stride = 0;  ///< It may be negative, where rows are of different tensors.
    std::int64_t column_stride = 0;
    std::int32_t tally = kNoTally;
    std::int32_t tally_stride = 0;
  };

  End from;
  End to;
  std::int32_t rows = 1;
  std::int32_t columns = 0;
  Place place = {};

  /// Its `count` rows from `first` on, and likewise columns.
  [[nodiscard]] constexpr Copy some_rows(std::int64_t first, std::int64_t count) const {
    Copy part = *this;
    part.from.offset += first * from.row_stride;
    part.to.offset += first * to.row_stride;
    part.place.position += first * place.row_stride;
    part.place.tally += static_cast<std::int32_t>(first * place.tally_stride);
    part.rows = static_cast<std::int32_t>(count);
    return part;
  }
  [[nodiscard]] constexpr Copy some_columns(std::int64_t first, std::int64_t count) const {
    Copy part = *this;
    part.from.offset += first * from.column_stride;
    part.to.offset += first * to.column_stride;
    part.place.position += first * place.column_stride;
    part.columns = static_cast<std::int32_t>(count);
    return part;
  }
};

/// Where a numbered buffer is during one update.
struct Location {
  std::byte* address = nullptr;
  const ReadableSource* source = nullptr;  ///< If set, the buffer has no address: it is this source's `index`-th.
  std::size_t index = 0;
};

/// Copies that a device runs as one piece of work.
struct Batch {
  std::span<const Copy> copies;
  std::span<const Location> buffers;
  std::byte* bucket = nullptr;
  /// Whether what is written outside the bucket will not be read soon, and so should bypass the caches.
  bool bypass_cache = false;
  /// Each copy with a tally adds to it the values that it writes, after the cast. Batches may share tallies, whose sums
  /// are to be read only after Device::drain().
  std::span<Tally> tallies = {};

  /// Null for zeros, for nowhere, and for a buffer that has no address.
  [[nodiscard]] std::byte* address_of(const Copy::End& end) const {
    if (end.buffer == Copy::kZeros || end.buffer == Copy::kNowhere) return nullptr;
    std::byte* base = end.buffer == Copy::kBucket ? bucket : buffers[end.buffer].address;
    return base == nullptr ? nullptr : base + end.offset;
  }
};

/// Runs batches, in any order and perhaps at once. No call allocates.
class Device {
 public:
  /// Events are numbered by the caller, below this.
  static constexpr int kEvents = 256;

  virtual ~Device() = default;

  /// How many batches can make progress at once.
  [[nodiscard]] virtual int lanes() const = 0;

  /// Starts `batch`. The last batch launched with `event` must have finished.
  virtual void launch(const Batch& batch, int event) = 0;
  /// Whether all that batch's writes are visible, to other processes too.
  [[nodiscard]] virtual bool finished(int event) = 0;

  /// Lends the calling thread for one batch. Returns false if there was nothing for it to do.
  virtual bool help() = 0;
  /// Returns when no batch is left that could touch memory.
  virtual void drain() noexcept = 0;

  /// The first failure since the last call, such as a source that could not be read. That batch counts as finished.
  [[nodiscard]] virtual std::exception_ptr take_failure() noexcept = 0;
};

class DrainOnExit {
 public:
  explicit DrainOnExit(Device& device) : device_(device) {}
  DrainOnExit(const DrainOnExit&) = delete;
  DrainOnExit& operator=(const DrainOnExit&) = delete;
  ~DrainOnExit() { device_.drain(); }

 private:
  Device& device_;
};

}  // namespace reshard
