#pragma once

#include <filesystem>

#include <reshard/layout.h>

#include "backends/models/config.h"

namespace reshard::files {

/// Writes what goes with the weights of `layout`: `config`, saying the type that most of them have, and
/// copies of the tokenizer and the model's other small files in `assets`.
void write_companions(const std::filesystem::path& folder, const Layout& layout, const Config& config,
                      const std::filesystem::path& assets);

}  // namespace reshard::files
