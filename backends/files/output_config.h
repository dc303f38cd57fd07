#pragma once

#include <string>

#include <reshard/layout.h>

#include "backends/files/safetensors_writer.h"
#include "backends/models/config.h"

namespace reshard::files {

/// Whether some tensors look like quantised weights or their scales. So does an attention mask of bytes.
[[nodiscard]] bool may_be_quantised(const Layout& layout);

/// The text of `config`, made true of the weights of `layout`: it names the type that most of them have, and claims
/// no quantisation that they lack. An engine's also gets the keys that transformers 5 no longer writes.
[[nodiscard]] std::string output_config(const Config& config, const Layout& layout, const Naming& naming);

}  // namespace reshard::files
