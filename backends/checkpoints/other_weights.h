#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "backends/checkpoints/checkpoint.h"

// A folder often holds both the weights that training started from and the trained ones, under any names.
// These checks refuse a checkpoint that could be the former.

namespace reshard::checkpoints {

struct SearchScope {
  std::filesystem::path root;
  std::vector<std::filesystem::path> skipped = {};     ///< With all that is below them.
  std::vector<std::filesystem::path> superseded = {};  ///< Whole tensors directly in these are no later.
  std::optional<std::filesystem::path> exports = {};   ///< Nor are those anywhere below this.
  bool counts_adapters = true;
};

/// Throws InputError, listing them, if `scope` has weights other than `chosen`, or is too large to search.
void require_no_other_weights(const Checkpoint& chosen, const SearchScope& scope);

/// Throws InputError unless `chosen` has all the weights of `copy`, as they are or cast.
void require_same_weights(const Checkpoint& chosen, const Checkpoint& copy);

}  // namespace reshard::checkpoints
