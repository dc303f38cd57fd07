// This names the files of a checkpoint that reshard writes.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace reshard::checkpoints {

/// Under this key of its metadata, an engine's file has its own name. Nothing else tells one rank's from another's.
constexpr const char* kOwnNameKey = "reshard_file";

/// Under this key, every file of ours has Naming::copied.
constexpr const char* kCopiedKey = "reshard_copied";

/// How the files of a written checkpoint are named.
struct Naming {
  /// If not, the one rank has model.safetensors, or numbered files with an index.
  bool is_engine = false;

  /// An engine numbers its files within one data-parallel rank and pipeline stage. So where these are above 1, each
  /// has a subfolder. Both divide the number of ranks, and dp is outermost.
  int dp = 1;
  int pp = 1;

  /// For each stage, F32 scalars of 1 that the engine wants in its files besides the weights. It may be empty.
  std::vector<std::vector<std::string>> ones = {};

  /// Digests of the small files that were copied beside the weights. Nothing else tells those from a user's own.
  std::string copied = {};

  /// Such as "model-rank-0-part-0.safetensors" or "dp-1/pp-0/model-rank-3-part-0.safetensors".
  [[nodiscard]] std::filesystem::path engine_file(int rank, int ranks, std::size_t part) const;
  [[nodiscard]] std::span<const std::string> ones_of(int rank, int ranks) const;
};

}  // namespace reshard::checkpoints
