#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include <reshard/source.h>

// This is the source of a trainer that shards its model as Megatron-Core does.

namespace reshard {
namespace megatron {

/// Megatron lays two grids over the same ranks, last axis fastest: (pp, dp, tp) for dense weights, and
/// (pp, the rest, ep, etp) for routed experts.
struct Parallelism {
  int tp = 1;
  int pp = 1;
  int vpp = 1;
  int dp = 1;
  int ep = 1;
  int etp = tp;
  std::optional<int> first = {};  ///< Layers on the first pipeline rank, if not an even share.
  std::optional<int> last = {};
  int mtp = 0;  ///< Layers for multi-token prediction, after the last of the others.
  /// For a model that Megatron can hold in both ways: a `HybridModel`, in which attention and MLP are a layer each.
  bool hybrid = false;

  [[nodiscard]] std::int64_t ranks() const { return std::int64_t{tp} * pp * dp; }
};

}  // namespace megatron

/// Rank `rank` of Megatron-Core's `GPTModel` or `HybridModel`, with any vision tower that Megatron-Bridge gives it.
/// Its buffers are the entries of its `state_dict()` under the local layer spec, such as
/// "decoder.layers.0.self_attention.linear_qkv.weight"; with virtual stages, after "model0." and so on.
/// `config` is the model's config.json or the folder with it, and `dtype` is the type of the trainer's weights, by
/// default the config's. Throws InputError if the model's family is unknown, or Megatron could not cut it so.
[[nodiscard]] std::unique_ptr<ShardSource> megatron_source(const std::filesystem::path& config,
                                                           const megatron::Parallelism& parallelism, int rank,
                                                           BufferLookup lookup, std::optional<DType> dtype = {});

}  // namespace reshard
