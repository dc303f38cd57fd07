#pragma once

#include <optional>
#include <vector>

#include "resharder/transforms/block_maxima.h"

// A transform adds a constant, dequantises, merges LoRA or quantises, wherever the layouts call for it. To the planner,
// it is a source with other tensors: each rank has its own buffers, and after them computed ones, which a Device works
// out as they are read. What their formulas need of other ranks comes beforehand, in at most two exchanges.

namespace reshard {

/// One process's part in transforming a source.
struct TransformPlan {
  Layout layout;  ///< The source as the planner is to see it.
  Subset only;    ///< The tensors of that which an update covers.
  std::vector<ComputedBuffer> computed = {};
  std::int32_t workspace_number = 0;  ///< As a buffer of the exchanges. It follows the source's.
  std::int64_t workspace_bytes = 0;

  /// In the order in which they run: one if `fetches_operands`, and one if there are `maxima`.
  std::vector<Exchange> exchanges = {};
  bool fetches_operands = false;   ///< The adapters' factors, or the scales of what is dequantised.
  std::int64_t operand_bytes = 0;  ///< They come first in the workspace.
  std::optional<BlockMaxima> maxima = {};
};

/// Nothing if the source can be sent as it is. Throws InputError, naming the tensor, if it cannot be transformed.
[[nodiscard]] std::optional<TransformPlan> plan_transforms(const Layout& source, const Layout& target,
                                                           const RankPlacement& placement, int process,
                                                           const Subset& only = {}, bool power_of_two_scales = false);

/// Just the layout that the planner is to see.
[[nodiscard]] Layout transformed_layout(const Layout& source, const Layout& target);

}  // namespace reshard
