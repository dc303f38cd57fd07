#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "backends/models/config.h"
#include "backends/models/megatron_table.h"

namespace reshard::megatron {

/// Our name for a `vocab_size` that may count padding.
constexpr std::string_view kEmbeddingRows = "embedding_rows";

/// Settings are the whole numbers and flags (as 0 or 1) among a run's arguments, or in its `TransformerConfig`.
/// Those of a part of the model have its name in front: "vision_config.num_heads".
struct Settings {
  std::string origin;  ///< What errors call them.
  std::map<std::string, std::int64_t, std::less<>> values;

  [[nodiscard]] bool empty() const { return values.empty(); }
  [[nodiscard]] std::optional<std::int64_t> find(std::string_view name) const;

  /// Throws InputError if weights made under these settings could have the shapes of `model`, but not its meaning.
  void require_fit(const Model& model, const MegatronTable& table, const Config& config) const;
};

}  // namespace reshard::megatron
