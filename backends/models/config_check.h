// This checks a checkpoint's tensors against the family of its config.
#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>

#include <reshard/layout.h>

#include "backends/models/config.h"
#include "backends/models/model.h"

namespace reshard {

/// The remedy for a missing tower.
inline constexpr std::string_view kTakeFromBase =
    "convert with --like the base model, and --dropped copy or --dropped omit";

/// "model.layers.3." of a name in that layer, if `stack` is "model.layers.". Otherwise it is empty.
[[nodiscard]] std::string_view layer_of(std::string_view name, std::string_view stack);

/// The variant that `tensors` are of.
[[nodiscard]] Variant variant_of(std::span<const Tensor> tensors);

/// Each of the model's weights must be among `tensors`, which may have no other weight in a layer.
/// Those outside its language model, such as a vision tower's, may be `left_out` instead. Throws InputError.
void check_weights(const Model& model, std::span<const Tensor> tensors, const std::set<std::string>& left_out);

}  // namespace reshard
