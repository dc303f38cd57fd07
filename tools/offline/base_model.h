#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/stored_model.h"

// This makes a trained checkpoint look like the published model that it started from.

namespace reshard {

/// What to do about tensors of the base that training dropped, such as MTP layers or a vision tower.
enum class Dropped { refuse, copy, omit };

struct Merged {
  StoredModel model;
  std::vector<std::string> dropped;
};

/// The checkpoint in `folder`, with the config and small files of `base`. Throws InputError if it has a
/// tensor that the base lacks, or has in another shape.
[[nodiscard]] Merged open_like(const std::filesystem::path& folder, checkpoints::OpenOptions options,
                               const StoredModel& base, Dropped dropped);

/// `layout`, which is hf's, with each tensor in the type that `base` stores it in. Throws InputError if
/// that takes more than a cast.
[[nodiscard]] Layout with_types_of(const StoredModel& base, const Layout& layout);

}  // namespace reshard
