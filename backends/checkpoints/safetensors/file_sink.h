// A FileSink lets an update write safetensors files, a few MiB at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <reshard/sink.h>

#include "backends/checkpoints/safetensors/writer.h"

namespace reshard::checkpoints {

/// A layout cut into slabs: stretches of its buffers that are delivered whole, and are small enough to
/// assemble in memory whatever the size of the model.
struct Slabs {
  /// Where a slab belongs.
  struct Origin {
    std::size_t buffer = 0;  ///< Among the same rank's buffers in the uncut layout.
    std::int64_t offset = 0;
  };

  Layout layout;
  std::vector<std::vector<Origin>> origins;  ///< Of each rank's buffers in `layout`.
};

/// Padding is left out, unless it lies in the gaps of a piece.
[[nodiscard]] Slabs cut_into_slabs(const Layout& layout, std::int64_t slab_bytes);

/// Writes one rank's slabs to its files.
class FileSink final : public Sink {
 public:
  /// `progress` is given the bytes of each group that has been written.
  FileSink(const Slabs& slabs, int rank, RankWriter writer, std::function<void(std::int64_t)> progress)
      : slabs_(slabs), rank_(rank), writer_(std::move(writer)), progress_(std::move(progress)) {}

  [[nodiscard]] const Layout& layout() const override { return slabs_.layout; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::span<const Memory> begin(Version /*version*/) override { return {}; }
  void take(const TensorGroup& group) override;
  void commit(Version /*version*/) override { writer_.close(); }
  /// The files are in an OutputFolder, which removes them.
  void abort(Aftermath /*aftermath*/) noexcept override {}

 private:
  const Slabs& slabs_;
  int rank_;
  RankWriter writer_;
  std::function<void(std::int64_t)> progress_;
};

}  // namespace reshard::checkpoints
