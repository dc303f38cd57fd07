// Trainers save a critic or a reward model with the config of the language model that it started from.
#pragma once

#include <span>
#include <string_view>

#include <reshard/layout.h>

#include "backends/models/config.h"

namespace reshard {

/// Whether the config's class is for classifying tokens or sequences.
[[nodiscard]] bool is_classifier(const Config& config);

/// Whether `name` is that of a classifier's last weight or bias.
[[nodiscard]] bool is_classifier_head(std::string_view name);

/// `config`, with the class that loads `tensors`, and as many labels as they have.
/// `had_tied_head` says that a language model's head was stored too, and is not among them.
[[nodiscard]] Config with_true_architecture(const Config& config, std::span<const Tensor> tensors, bool had_tied_head);

}  // namespace reshard
