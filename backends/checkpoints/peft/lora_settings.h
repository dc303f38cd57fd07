#pragma once

#include <filesystem>
#include <memory>
#include <regex>
#include <string>
#include <vector>

#include "interface/support/file.h"

namespace reshard::checkpoints {

/// LoraSettings reads PEFT's adapter_config.json.
class LoraSettings {
 public:
  /// Throws InputError, naming the file and the key, unless it describes plain LoRA.
  explicit LoraSettings(const std::filesystem::path& path);

  [[nodiscard]] const std::shared_ptr<const InputFile>& file() const { return file_; }
  /// Whether the adapted layers hold their matrices as [in, out].
  [[nodiscard]] bool is_transposed() const { return transposed_; }
  [[nodiscard]] std::int64_t rank_of(const std::string& module) const;
  [[nodiscard]] float scale_of(const std::string& module) const;

  /// A number, and the modules that have another. The first pattern that fits applies.
  struct Setting {
    double usual = 0;
    std::vector<std::pair<std::regex, double>> exceptions;

    [[nodiscard]] double of(const std::string& module) const;
  };

 private:
  std::shared_ptr<const InputFile> file_;
  Setting rank_;
  Setting alpha_;
  bool stabilized_ = false;
  bool transposed_ = false;
};

}  // namespace reshard::checkpoints
