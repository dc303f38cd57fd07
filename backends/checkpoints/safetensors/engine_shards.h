#pragma once

#include <filesystem>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/safetensors/naming.h"

// A folder of engine shards says in `reshard.json` how they were cut, so that it can be read back.

namespace reshard::checkpoints {

/// Their Contents::format. Unlike a trainer's, their padding must be zeros.
constexpr const char* kEngineShardsFormat = "engine-shards";

/// Also makes the subfolders that `naming` needs.
void write_shard_manifest(const std::filesystem::path& folder, const Layout& layout, const Naming& naming,
                          std::string_view spec);

/// The spec that the manifest in `folder` names, if there is one. It is for people to read, and nothing checks it.
[[nodiscard]] std::optional<std::string> read_shard_spec(const std::filesystem::path& folder);

[[nodiscard]] bool is_engine_shard_file(std::string_view name);

/// Throws InputError if the shards have no manifest, or differ from it.
[[nodiscard]] Contents read_engine_shards(const std::filesystem::path& folder);

}  // namespace reshard::checkpoints
