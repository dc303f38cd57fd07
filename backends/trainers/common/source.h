#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>

#include <reshard/source.h>

#include "backends/models/model.h"

// Every trainer's ShardSource is made from these, and from the layout that its own folder gives.

namespace reshard {

/// Throws InputError unless each of the sizes of a mesh or a grid is at least 1, and not absurdly large.
void require_sizes(std::initializer_list<int> sizes);

/// The model as a trainer holds it. Throws InputError for a `dtype` that weights are not trained in.
[[nodiscard]] Model trained_model(const std::filesystem::path& config, std::optional<DType> dtype, int mtp_layers = 0);

/// Rank `rank` of `layout`, which asks `lookup` for its memory in each update.
[[nodiscard]] std::unique_ptr<ShardSource> lookup_source(Layout layout, int rank, BufferLookup lookup);

}  // namespace reshard
