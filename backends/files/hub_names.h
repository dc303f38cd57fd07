#pragma once

#include "backends/files/contents.h"
#include "backends/models/config.h"

namespace reshard::files {

/// Makes the pieces name logical tensors: drops buffers that the model derives anew, such as `inv_freq`,
/// and treats a tied head as the embedding. Throws InputError if the two differ.
void use_hub_names(Contents& contents, const Config& config);

}  // namespace reshard::files
