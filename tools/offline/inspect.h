// This describes how a checkpoint holds its tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <reshard/digest.h>

#include "backends/checkpoints/checkpoint.h"

namespace reshard {

/// How one tensor is spread over the ranks.
struct TensorSummary {
  Tensor tensor;
  DType dtype = DType::f32;
  std::int64_t parts = 0;     ///< Its distinct boxes.
  std::vector<int> axes;      ///< Those that are cut.
  std::int64_t replicas = 0;  ///< The copies of a box; the most, if that varies.
};

struct Inspection {
  std::vector<TensorSummary> tensors;
  std::optional<std::string> spec;      ///< What engine shards were written as.
  bool checked_against_config = false;  ///< Only a known family says which tensors there should be.
  std::vector<std::string> unexpected;  ///< What the config does not call for.
  std::optional<std::string> problem;   ///< Why it is not a whole model, or which of its replicas differ.
  std::optional<Digest> digest;
};

/// What to find out by reading the weights, if the checkpoint is a whole model.
struct InspectOptions {
  bool digest = false;
  bool compare_replicas = false;
};

/// Describes the checkpoint that was opened from `folder`.
[[nodiscard]] Inspection inspect(const checkpoints::Checkpoint& checkpoint, const std::filesystem::path& folder,
                                 const InspectOptions& options);

}  // namespace reshard
