// This makes the config.json of an output, so that it is true of the weights beside it.
#pragma once

#include <set>
#include <string>

#include <reshard/layout.h>

#include "backends/checkpoints/safetensors/writer.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// Whether some tensors look like quantised weights or their scales. So does an attention mask of bytes.
[[nodiscard]] bool may_be_quantized(const Layout& layout);

/// The names of the scales of a layout in block FP8. None, unless each tensor in e4m3 is a matrix that has them.
[[nodiscard]] std::set<std::string> block_scales(const Layout& layout);

/// Whether a config says that its block scales are powers of two.
[[nodiscard]] bool has_power_of_two_scales(const Config& config);

/// Where the scales of a written checkpoint come from.
enum class Scales : std::uint8_t { as_stored, exact, powers_of_two };

/// The text of `config`, made true of the weights of `layout`: it names the type that most of them have, claims no
/// quantisation that they lack, and describes one that is new. An engine's also gets the keys that transformers 5 no
/// longer writes.
[[nodiscard]] std::string output_config(const Config& config, const Layout& layout, const Naming& naming,
                                        Scales scales);

}  // namespace reshard::checkpoints
