#pragma once

#include <filesystem>
#include <memory>
#include <regex>
#include <string>
#include <vector>

#include "interface/support/file.h"

namespace reshard::checkpoints {

/// What PEFT's adapter_config.json says.
struct LoraSettings {
  /// A number, and the modules that have another. The first pattern that fits applies.
  struct Setting {
    double usual = 0;
    std::vector<std::pair<std::regex, double>> exceptions;

    [[nodiscard]] double of(const std::string& module) const;
  };

  std::shared_ptr<const InputFile> file;
  Setting rank;
  Setting alpha;
  bool stabilized = false;  ///< The scale is alpha over the root of the rank, and not over the rank.
  bool transposed = false;  ///< The adapted layers hold their matrices as [in, out].
};

/// Throws InputError, naming the file and the key, unless it describes plain LoRA.
[[nodiscard]] LoraSettings read_lora_settings(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
