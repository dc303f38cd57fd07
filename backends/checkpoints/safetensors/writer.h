#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <reshard/layout.h>

#include "backends/checkpoints/safetensors/naming.h"
#include "interface/support/file.h"

namespace reshard::checkpoints {

/// A RankWriter writes the safetensors files of one rank. They are created at full size and full of zeros, so their
/// bytes can be written in any order. The headers come last, so what a killed process leaves cannot be loaded. An
/// engine's files leave out tensors that have no elements.
class RankWriter {
 public:
  RankWriter(const std::filesystem::path& folder, const Layout& layout, int rank, const Naming& naming);

  /// Writes from byte `offset` of the rank's `buffer`-th buffer. `bytes` must stay valid until flush(), so
  /// that writes which continue one another can be joined.
  void write(std::size_t buffer, std::int64_t offset, std::span<const std::byte> bytes);
  void flush();
  /// Returns once everything is on disk.
  void close();

 private:
  struct Position {
    std::size_t file = 0;
    std::int64_t offset = 0;
  };

  std::vector<OutputFile> files_;
  std::vector<std::string> headers_;  ///< Of each file.
  std::vector<Position> starts_;      ///< Of each buffer.
  Position pending_at_;
  std::span<const std::byte> pending_;
};

}  // namespace reshard::checkpoints
