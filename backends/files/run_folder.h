#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace reshard::files {

/// Where trainers put the parts of one save, given a run's folder, a step's, or that of the weights themselves.
class RunFolder {
 public:
  /// Throws InputError if `folder` cannot be read, or does not say which of its steps is meant.
  explicit RunFolder(const std::filesystem::path& folder);

  /// The folder of the save, such as `iter_0000100` or `global_step_100/actor`.
  [[nodiscard]] const std::filesystem::path& save() const { return way_.back(); }

  /// The folders that may hold the weights, best first.
  [[nodiscard]] std::vector<std::filesystem::path> weight_folders() const;

  /// The nearest folder with a config.json.
  [[nodiscard]] std::optional<std::filesystem::path> find_assets() const;

  /// A PEFT adapter that was saved apart from the weights.
  [[nodiscard]] std::optional<std::filesystem::path> find_adapter() const;

 private:
  std::vector<std::filesystem::path> way_;  ///< The folders from the run's to the save's.
};

}  // namespace reshard::files
