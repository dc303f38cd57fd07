#pragma once

#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// Where trainers put the parts of one save, given a run's folder, a step's, or that of the weights themselves.
/// A file of whole tensors, or an index of them, stands for just those.
class RunFolder {
 public:
  /// Throws InputError if `folder` cannot be read, or does not say which of its steps is meant.
  explicit RunFolder(const std::filesystem::path& folder);

  /// The folder of the save, such as `iter_0000100` or `global_step_100/actor`.
  [[nodiscard]] const std::filesystem::path& save() const { return way_.back(); }

  /// The folders that may hold the weights, best first.
  [[nodiscard]] std::vector<std::filesystem::path> weight_folders() const;

  /// The folder with the trained weights, and its contents; nullopt if there are no weights.
  /// Throws InputError if there is no telling them from those that the training started from.
  [[nodiscard]] std::optional<std::pair<std::filesystem::path, Contents>> read(const Config& config) const;

  /// The nearest folder with a config.json.
  [[nodiscard]] std::optional<std::filesystem::path> find_assets() const;

  /// A PEFT adapter that was saved apart from the weights.
  [[nodiscard]] std::optional<std::filesystem::path> find_adapter() const;

 private:
  std::vector<std::filesystem::path> way_;     ///< The folders from the run's to the save's.
  std::optional<std::filesystem::path> file_;  ///< If a file was named.
};

}  // namespace reshard::checkpoints
