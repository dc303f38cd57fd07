#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backends/models/role.h"

namespace reshard::megatron {

/// A Key is a key of a state dict or of a distributed checkpoint, under the local or the TransformerEngine spec, taken
/// apart. "decoder.layers.3.mlp.experts.linear_fc1.weight5" is "linear_fc1.weight" of expert 5 of layer 3.
struct Key {
  enum class Form : std::uint8_t {
    plain,
    gate_half,  ///< `singleton_local_shards` saves the halves of `linear_fc1` under keys of their own.
    up_half,
    grouped,  ///< The legacy GroupedMLP: all of a rank's experts in turn, each transposed.
  };

  std::string name;  ///< As Parameter::name() has it.
  bool in_layer = false;
  bool in_expert = false;
  // These are kNone where the tensor has an axis for them instead. They may count from a rank's first.
  int layer = Slot::kNone;
  int expert = Slot::kNone;
  int mtp_layer = Slot::kNone;  ///< For "mtp.layers.K.", which is not `in_layer`.
  Form form = Form::plain;

  /// Any text is a key, though perhaps not of a parameter that reshard knows.
  [[nodiscard]] static Key parse(std::string_view text);
};

}  // namespace reshard::megatron
