// A trainer saves its tokenizer anew, in other bytes than the base's. This finds the small files that really changed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backends/checkpoints/output/companions.h"

namespace reshard {

/// What must replace the base's small files, to keep the run's generation settings, tokens and chat templates.
/// `is_resized` says that the run's vocabulary has another size. Adds a line to `notes` for each difference.
[[nodiscard]] checkpoints::Replacements trained_files(const std::filesystem::path& base_folder,
                                                      const std::filesystem::path& run_folder, bool is_resized,
                                                      std::vector<std::string>& notes);

}  // namespace reshard
