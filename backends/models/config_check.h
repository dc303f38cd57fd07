// These throw InputError, naming a tensor or a size, if a checkpoint's tensors disagree with its config.
#pragma once

#include <set>
#include <span>
#include <string>

#include <reshard/layout.h>

#include "backends/models/config.h"
#include "backends/models/model.h"

namespace reshard {

/// The variant that `tensors` are of.
[[nodiscard]] Variant variant_of(std::span<const Tensor> tensors);

/// Each of the model's weights must be among `tensors`, which may have no other weight in a layer.
/// Those outside its language model, such as a vision tower's, may be `left_out` instead.
void check_weights(const Model& model, std::span<const Tensor> tensors, const std::set<std::string>& left_out);

/// This checks what it can of an architecture that has no family: the width and the number of layers of its language
/// model and its vision tower, and its vocabulary, as far as the config and the tensors have the usual names for them.
void check_usual_sizes(const Config& config, std::span<const Tensor> tensors);

}  // namespace reshard
