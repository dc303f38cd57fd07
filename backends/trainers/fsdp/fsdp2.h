#pragma once

#include <reshard/fsdp.h>

#include "backends/models/model.h"

namespace reshard::fsdp {

/// This is the layout of `fully_shard`, over tensor parallelism if the mesh has any. A rank holds each parameter's
/// local tensor under its hub name, and all of any buffer.
[[nodiscard]] Layout fsdp2_layout(const Model& model, const Mesh& mesh);

}  // namespace reshard::fsdp
