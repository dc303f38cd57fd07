#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/stored_model.h"
#include "backends/checkpoints/output/companions.h"

// This makes a trained checkpoint look like the published model that it started from.

namespace reshard {

/// What to do about tensors of the base that training dropped, such as MTP layers or a vision tower.
enum class Dropped { refuse, copy, omit };

struct Merged {
  StoredModel model;
  std::vector<std::string> dropped = {};
  std::vector<std::string> notes = {};  ///< What it keeps of the run's config and small files, in words.
  checkpoints::Replacements small_files = {};
};

/// The checkpoint in `folder`, with the config and small files of `base` but for what the run changed in them.
/// Throws InputError if it has a tensor that the base lacks, or has in another shape, and those changes do not say why.
[[nodiscard]] Merged open_like(const std::filesystem::path& folder, checkpoints::OpenOptions options,
                               const StoredModel& base, Dropped dropped);

/// `layout`, which is hf's, with each tensor in the type that `base` stores it in. Throws InputError if
/// that takes more than a cast, or quantising to block FP8.
[[nodiscard]] Layout with_types_of(const StoredModel& base, const Layout& layout);

}  // namespace reshard
