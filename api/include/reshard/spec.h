// A spec, such as "vllm:tp=4", names the layout of a trainer or an engine.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include <reshard/layout.h>

namespace reshard {

struct SpecOptions {
  /// The default is the config's. A tensor that trainers and engines keep in fp32, as they do a router's bias, stays
  /// so. DType::f8_e4m3 means block FP8: the projections get that type, with scales, as docs/fp8.md describes.
  std::optional<DType> dtype = {};
  /// Delivery::tensors is for "hf" only.
  Delivery delivery = Delivery::shards;
};

/// How a trainer or an engine holds the model of `config`, which is a config.json or the folder with it.
/// `spec` is such as "fsdp2:shard=8", "megatron:tp=2,pp=4" or "vllm:tp=4"; docs/layouts.md lists them all.
/// Throws InputError if the family is unknown, or the model cannot be cut that way.
[[nodiscard]] Layout make_layout(std::string_view spec, const std::filesystem::path& config,
                                 const SpecOptions& options = {});

}  // namespace reshard
