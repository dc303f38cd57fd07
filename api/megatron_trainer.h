#pragma once

#include <span>
#include <string_view>

#include "backends/trainers/megatron/trainer.h"

namespace reshard {

/// Whether the text of a config.json describes a language model of a known family. Throws InputError.
[[nodiscard]] inline bool has_family(std::string_view config) {
  return find_language_model(Config(config, "the config")) != nullptr;
}

/// What one rank of a running Megatron-Core trainer holds. `config` is the text of the model's config.json, and
/// `origin` is what errors call it. Throws InputError.
[[nodiscard]] inline megatron::LiveRank describe_megatron_rank(std::string_view config, std::string_view origin,
                                                               const megatron::Settings& settings,
                                                               std::span<const megatron::LiveTensor> tensors) {
  return megatron::describe_rank(Config(config, std::string(origin)), settings, tensors);
}

}  // namespace reshard
