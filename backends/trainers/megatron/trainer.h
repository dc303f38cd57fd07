// This describes one rank of a running Megatron trainer, for the Python package.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "backends/trainers/megatron/settings.h"
#include "backends/trainers/megatron/sharded_tensor.h"

namespace reshard::megatron {

/// A parameter or buffer of a running trainer, as `sharded_state_dict()` describes it.
struct LiveTensor {
  std::string name;
  std::vector<ShardedTensor> shards;  ///< Several, if it joins what lies apart in the entry: gate and up.
};

struct LiveRank {
  std::vector<std::vector<Piece>> pieces;      ///< For each tensor.
  std::map<std::string, std::string> aliases;  ///< The name of a tied head, with that of the embedding.
};

/// What `tensors`, which are all that one rank has, hold of the model that `config` describes.
/// Throws InputError, naming the tensor or the setting, unless they are that model's.
[[nodiscard]] LiveRank describe_rank(const Config& config, const Settings& settings,
                                     std::span<const LiveTensor> tensors);

}  // namespace reshard::megatron
