#pragma once

#include <reshard/fsdp.h>

#include "backends/models/model.h"

namespace reshard::fsdp {

/// This is the layout of `FullyShardedDataParallel` with `use_orig_params=False`, wrapped around each decoder layer and
/// the root. A rank holds an equal range of each unit's `_flat_param`, and all of any buffer. The mesh has no TP.
[[nodiscard]] Layout fsdp1_layout(const Model& model, const Mesh& mesh);

}  // namespace reshard::fsdp
