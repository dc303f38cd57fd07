#pragma once

#include <cstdint>
#include <vector>

#include "backends/files/contents.h"
#include "backends/megatron/key.h"
#include "backends/megatron/parameter.h"

// What the readers of Megatron's two formats have in common.

namespace reshard::files {

/// The parameter that `key` names in `layer` and `expert`. A vocabulary is padded to `rows`.
/// Throws InputError if the model has none.
[[nodiscard]] megatron::Parameter parameter_for(const Model& model, const megatron::Key& key, std::int64_t layer,
                                                std::int64_t expert, std::int64_t rows);

/// `stored`, whose pieces are those of the parameter `key`, under each name that it has on the hub.
[[nodiscard]] std::vector<StoredBuffer> with_copies(const Model& model, const megatron::Key& key, StoredBuffer stored);

}  // namespace reshard::files
