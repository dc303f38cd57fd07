#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include <reshard/stream.h>

#include "interface/copy.h"
#include "interface/formula.h"
#include "interface/readable_source.h"
#include "interface/support/posix.h"

namespace reshard {

/// Where a numbered buffer is during one update.
struct Location {
  std::byte* address = nullptr;
  const ReadableSource* source = nullptr;  ///< If set, the buffer has no address: it is this source's `index`-th.
  std::size_t index = 0;
  const ComputedBuffer* computed = nullptr;  ///< If set, it has no address either.

  [[nodiscard]] bool is_produced_on_demand() const { return source != nullptr || computed != nullptr; }
};

/// Copies that a device runs as one piece of work.
struct Batch {
  std::span<const Copy> copies;
  std::span<const Location> buffers;
  std::byte* bucket = nullptr;
  /// Whether what is written outside the bucket will not be read soon, and so should bypass the caches.
  bool bypass_cache = false;
  /// Each copy with a partial digest adds to it the values that it writes, after the cast. Batches may share partial
  /// digests, whose sums are to be read only after Device::drain().
  std::span<PartialDigest> partials = {};

  /// Null for zeros, for nowhere, and for a buffer that has no address.
  [[nodiscard]] std::byte* address_of(const Copy::End& end) const {
    if (end.buffer == Copy::kZeros || end.buffer == Copy::kNowhere) return nullptr;
    std::byte* base = end.buffer == Copy::kBucket ? bucket : buffers[end.buffer].address;
    return base == nullptr ? nullptr : base + end.offset;
  }
};

/// The buffers that the next batches will name.
struct Binding {
  std::span<const Location> buffers;
  std::span<const std::int64_t> sizes;
  std::function<std::string(std::size_t number)> name_of;
  Stream stream = nullptr;                         ///< The caller's work on them is on this,
  std::chrono::steady_clock::time_point deadline;  ///< and must be over by then.
};

/// Bytes that something holds.
struct Footprint {
  std::int64_t host = 0;
  std::int64_t gpu = 0;

  Footprint operator+(Footprint other) const { return {host + other.host, gpu + other.gpu}; }
};

/// Runs batches, in any order and perhaps at once. Only allocate() and open_workspace() allocate.
class Device {
 public:
  /// Events are numbered by the caller, below this.
  static constexpr int kEvents = 256;

  virtual ~Device() = default;

  /// How many batches can make progress at once.
  [[nodiscard]] virtual int lanes() const = 0;

  /// Comes before the batches of each update or audit, while none is running.
  virtual void bind(const Binding& /*binding*/) {}

  /// Starts `batch`. The last batch launched with `event` must have finished.
  virtual void launch(const Batch& batch, int event) = 0;
  /// Whether all that batch's writes are visible, to other processes too.
  [[nodiscard]] virtual bool finished(int event) = 0;

  /// Lends the calling thread for one batch. Returns false if there was nothing for it to do.
  virtual bool help() = 0;
  /// Returns when no batch is left that could touch memory.
  virtual void drain() noexcept = 0;

  /// The first failure since the last call, such as a source that could not be read, or an OverflowError. That batch
  /// counts as finished.
  [[nodiscard]] virtual std::exception_ptr take_failure() noexcept = 0;

  // These are for computed buffers. No batch may be running, and their work is over when they return.

  /// Makes the workspace, and whatever else the `computed` buffers need. Called once, before any of them is bound.
  [[nodiscard]] virtual std::span<std::byte> open_workspace(std::int64_t bytes,
                                                            std::span<const ComputedBuffer> computed) = 0;
  /// Lets formulas see what the host, or a copy, has written to some `bytes` of the workspace.
  virtual void upload_workspace(Interval /*bytes*/) {}
  /// Writes Formula::maxima for each of the bound `buffers` that has codes. Throws if an input cannot be read.
  virtual void find_maxima(std::span<const Location> buffers) = 0;

  // The rest is for a device with memory and streams of its own.

  [[nodiscard]] virtual std::optional<int> gpu() const { return std::nullopt; }
  [[nodiscard]] virtual bool is_on_gpu(const std::byte* /*address*/) const { return false; }
  /// Of the GPU's memory; nothing if there is none.
  [[nodiscard]] virtual Allocation allocate(std::size_t /*bytes*/) { return {}; }
  /// Later batches, and drain(), wait for the work that is on `stream` now.
  virtual void follow(Stream /*stream*/) {}
  [[nodiscard]] virtual Footprint footprint() const { return {}; }
};

}  // namespace reshard
