#pragma once

#include <cstdint>
#include <vector>

#include "backends/files/tied_head.h"
#include "backends/megatron/key.h"
#include "backends/megatron/parameter.h"
#include "interface/fail.h"

// What the readers of Megatron's two formats have in common.

namespace reshard::files {

/// The parameter that `key` names in `layer` and `expert`. A vocabulary is padded to `rows`.
/// Throws InputError if the model has none.
[[nodiscard]] inline megatron::Parameter parameter_for(const Model& model, const megatron::Key& key, std::int64_t layer,
                                                       std::int64_t expert, std::int64_t rows) {
  if (key.name.starts_with("mtp.")) fail("reshard does not convert multi-token prediction layers from Megatron");
  auto parameter = megatron::Parameter::named(model, key.name, static_cast<int>(layer), static_cast<int>(expert));
  if (!parameter) fail("the {} model that the config describes has no such tensor", model.family().model_type);
  if (const Role role = parameter->slot().role; role == Role::embedding || role == Role::head) parameter->pad_to(rows);
  return std::move(*parameter);
}

/// A tied model has no head, so its `output_layer` comes as pieces of the embedding. This calls them the head
/// again, so that they are compared with the embedding rather than taken for a copy of it.
inline void name_head(const megatron::Key& key, std::vector<Piece>& pieces) {
  if (key.name != "output_layer.weight") return;
  for (Piece& piece : pieces) piece.tensor.name = kHeadName;
}

}  // namespace reshard::files
