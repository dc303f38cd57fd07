#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include <reshard/source.h>

// These are the sources of a trainer that shards its model as PyTorch's FSDP1 or FSDP2 does. `config` is the model's
// config.json or the folder with it, and `dtype` is the type of the trainer's weights, by default the config's.
// Each throws InputError if the model's family is unknown, or the mesh has no such rank.

namespace reshard {
namespace fsdp {

/// A device mesh. Ranks are `arange(ranks).reshape(replicate, shard, tp)`.
struct Mesh {
  int replicate = 1;
  int shard = 1;
  int tp = 1;
  /// Whether a layer's experts are in two tensors, as in transformers 5, and not each in its own, as in transformers 4.
  bool stacked_experts = false;

  [[nodiscard]] std::int64_t ranks() const { return std::int64_t{replicate} * shard * tp; }
};

}  // namespace fsdp

/// Rank `rank` of `FullyShardedDataParallel`, wrapped around each decoder layer and the root. Its buffers are its
/// parts of the flat parameters, such as "model.layers.0._flat_param" and "_flat_param". The mesh has no TP.
[[nodiscard]] std::unique_ptr<ShardSource> fsdp1_source(const std::filesystem::path& config, const fsdp::Mesh& mesh,
                                                        int rank, BufferLookup lookup, std::optional<DType> dtype = {});

/// Rank `rank` of `fully_shard`. Its buffers are the local tensors of its parameters, under their names on the hub.
/// Stacked experts are "mlp.experts.gate_up_proj" and "mlp.experts.down_proj" of their layer.
[[nodiscard]] std::unique_ptr<ShardSource> fsdp2_source(const std::filesystem::path& config, const fsdp::Mesh& mesh,
                                                        int rank, BufferLookup lookup, std::optional<DType> dtype = {});

}  // namespace reshard
