#pragma once

#include <memory>

#include "resharder/transforms/pipeline.h"

namespace reshard::transforms {

struct Request {
  Subset only = {};
  bool power_of_two_scales = false;
  int threads = 1;
  std::unique_ptr<TransformDevice> gpu_device = {};  ///< If this process has a GPU.
};

/// Dequantises, merges LoRA and quantises, in that order, wherever `target` calls for it. Null if it nowhere does.
/// `origins` are the ranks of `source` in this `process`. Throws InputError, naming the tensor.
[[nodiscard]] std::unique_ptr<Pipeline> transform(const Layout& source, const Layout& target,
                                                  const RankPlacement& placement, int process,
                                                  std::span<ShardSource* const> origins, Request request);

/// Just the layout that this gives.
[[nodiscard]] Layout transformed_layout(const Layout& source, const Layout& target);

}  // namespace reshard::transforms
