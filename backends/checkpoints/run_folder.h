#pragma once

#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/other_weights.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// A RunFolder knows where trainers put the parts of one save, given a run's folder, a step's, or that of the weights
/// themselves. A file of weights, or an index of them, stands for just the save that it is part of.
class RunFolder {
 public:
  /// Throws InputError if `folder` cannot be read, or does not say which of its steps is meant.
  explicit RunFolder(const std::filesystem::path& folder);

  /// The folder of the save, such as `iter_0000100` or `global_step_100/actor`.
  [[nodiscard]] const std::filesystem::path& save() const { return levels_.back(); }

  /// The folders that may hold the weights, best first.
  [[nodiscard]] std::vector<std::filesystem::path> weight_folders() const;

  [[nodiscard]] bool names_a_file() const { return file_.has_value(); }

  /// The folder with the weights, and its contents; nullopt if there are none. A trainer's files come first.
  [[nodiscard]] std::optional<std::pair<std::filesystem::path, Contents>> read(const Config& config) const;

  /// Where there may be weights that were trained further than those, which are a trainer's files or not.
  [[nodiscard]] SearchScope search_scope(bool of_trainer_files) const;

  /// The nearest folder with a config.json.
  [[nodiscard]] std::optional<std::filesystem::path> find_assets() const;

  /// A PEFT adapter that was saved apart from the weights.
  [[nodiscard]] std::optional<std::filesystem::path> find_adapter() const;

 private:
  std::vector<std::filesystem::path> levels_;  ///< The folders from the run's to the save's.
  std::filesystem::path root_;                 ///< The one that was named.
  std::optional<std::filesystem::path> file_;  ///< If a file was named.
};

}  // namespace reshard::checkpoints
