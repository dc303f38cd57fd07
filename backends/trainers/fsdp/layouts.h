// These give the layouts of FSDP1 and FSDP2 trainers.
#pragma once

#include <reshard/fsdp.h>

#include "backends/models/model.h"

namespace reshard::fsdp {

/// `FullyShardedDataParallel` with `use_orig_params=False`, wrapped around each decoder layer and
/// the root. A rank holds an equal range of each unit's `_flat_param`, and all of any buffer. The mesh has no TP.
[[nodiscard]] Layout fsdp1_layout(const Model& model, const Mesh& mesh);

/// `fully_shard`, over tensor parallelism if the mesh has any. A rank holds each parameter's
/// local tensor under its hub name, and all of any buffer.
[[nodiscard]] Layout fsdp2_layout(const Model& model, const Mesh& mesh);

}  // namespace reshard::fsdp
