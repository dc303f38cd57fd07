#pragma once

#include <filesystem>

namespace reshard::files {

/// Copies the tokenizer, processor, chat templates and the model's other small files, but not its config.
void copy_companions(const std::filesystem::path& assets, const std::filesystem::path& folder);

}  // namespace reshard::files
