#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <reshard/memory.h>

#include "backends/devices/cuda/gpu.h"
#include "interface/support/posix.h"

namespace reshard::cli {

/// `layout`, for a trainer that holds each tensor with its addend added. To take that off first would change the
/// weights, by rounding.
[[nodiscard]] Layout without_addends(const Layout& layout);

/// RankBuffers are one rank's buffers in this process's memory, standing in for a trainer's or an engine's.
/// They are aligned and paged as PyTorch's are: to 64 bytes, with no request for huge pages.
class RankBuffers {
 public:
  RankBuffers(const Layout& layout, int rank);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] int rank() const { return rank_; }
  /// On the host.
  [[nodiscard]] std::span<const Memory> memory() const { return memory_; }

  /// Copies all to `gpu`, unless that is null. Sources and sinks that are made afterwards have the copy.
  void copy_to(const cuda::Gpu* gpu);
  /// Copies it there again, and back, if there is one.
  void upload() const;
  void fetch() const;

  [[nodiscard]] std::unique_ptr<ShardSource> as_source() const;
  [[nodiscard]] std::unique_ptr<Sink> as_sink() const;

  /// So that a byte which an update fails to write shows.
  void fill_with_noise(std::uint64_t seed) const;
  /// So that a trainer's padding shows if it is ever sent.
  void fill_padding_with_noise() const;

 private:
  [[nodiscard]] std::vector<Memory> live_memory() const;

  Layout layout_;
  int rank_;
  Mapping arena_;
  std::vector<Memory> memory_;
  const cuda::Gpu* gpu_ = nullptr;
  Allocation device_copy_;
};

}  // namespace reshard::cli
