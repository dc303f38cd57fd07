#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <utility>

#include "interface/copy.h"

namespace reshard {

/// One thread's additions to partial digests that others add to as well. An atomic addition waits for all the streaming
/// stores under way, so they are collected here, and made together.
class DigestAccumulator {
 public:
  explicit DigestAccumulator(std::span<PartialDigest> partials = {}) : partials_(partials) {}  // NOLINT(*-member-init)
  DigestAccumulator(const DigestAccumulator&) = delete;
  DigestAccumulator& operator=(const DigestAccumulator&) = delete;
  ~DigestAccumulator() { flush(); }

  [[nodiscard]] bool has_partials() const { return !partials_.empty(); }
  [[nodiscard]] std::uint64_t key_of(std::int64_t partial) const { return partials_[partial].key; }

  void add(std::int64_t partial, Digest digest, std::int64_t elements) {
    if (filled_ == 0 || lines_[filled_ - 1].partial != partial) {
      if (filled_ == lines_.size()) flush();
      lines_[filled_++] = {partial, 0, 0, 0};
    }
    Line& line = lines_[filled_ - 1];
    line.high += digest.high;
    line.low += digest.low;
    line.elements += elements;
  }

 private:
  /// Plain numbers, so that a new accumulator need not be cleared.
  struct Line {
    std::int64_t partial;
    std::uint32_t high;
    std::uint32_t low;
    std::int64_t elements;
  };

  [[gnu::noinline]] void flush() {
    for (const Line& line : std::span(lines_).first(std::exchange(filled_, 0))) {
      PartialDigest& partial = partials_[line.partial];
      std::atomic_ref(partial.digest.high).fetch_add(line.high, std::memory_order_relaxed);
      std::atomic_ref(partial.digest.low).fetch_add(line.low, std::memory_order_relaxed);
      std::atomic_ref(partial.elements).fetch_add(line.elements, std::memory_order_relaxed);
    }
  }

  std::span<PartialDigest> partials_;
  std::array<Line, 128> lines_;
  std::size_t filled_ = 0;
};

}  // namespace reshard
