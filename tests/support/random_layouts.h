#pragma once

#include "support/fixture.h"
#include "support/random.h"

namespace reshard::test {

/// A pair of layouts that can be connected, and where their ranks run.
struct Pairing {
  Side source;
  Side target;
  std::optional<Names> only;
};

/// Draws tensors, from scalars and empty ones to four axes, and two ways to hold them: any boxes, interleaves,
/// replicas, transposed and gapped views, fused buffers, padding, mixed types, both deliveries, and sources that are
/// read on demand.
[[nodiscard]] Pairing random_pairing(Random& random, int processes);

/// The same ways to hold matrices that either side may have in block FP8, and that may have LoRA adapters or addends.
/// support/transformed.h has their values.
[[nodiscard]] Pairing random_transformed_pairing(Random& random, int processes);

}  // namespace reshard::test
