#include "backends/checkpoints/run_folder.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/formats.h"
#include "backends/checkpoints/hub_reader.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTracker = "latest_checkpointed_iteration.txt";
constexpr std::int64_t kMaxTrackerBytes = 256;

// verl's, before and after it split a save by kind of state; slime's; and accelerate's.
constexpr std::array kWeightFolders{"dist_ckpt",   "model/dist_ckpt",  "model", "pytorch_model_fsdp_0",
                                    "huggingface", "model/huggingface"};

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool is_step(std::string_view name) {
  return name == "release" || numbers_in(name, "iter_#") || numbers_in(name, "global_step_#");
}

/// Whether a trainer gives this name to a folder inside a run's.
bool is_part_of_run(const std::string& name) {
  return is_step(name) || name == "dist_ckpt" || name == "model" || name == "pytorch_model_fsdp_0";
}

/// The text of a file that holds one word. People write these by hand, to go back to an earlier step.
std::string read_word(const fs::path& path) {
  constexpr std::string_view kBlanks = " \t\r\n";
  std::string text = read_text(path, kMaxTrackerBytes);
  text.erase(text.find_last_not_of(kBlanks) + 1);
  return text.erase(0, text.find_first_not_of(kBlanks));
}

fs::path tracked_step(const fs::path& folder) {
  const fs::path tracker = folder / kTracker;
  const std::string text = read_word(tracker);
  std::vector<std::string> names{text};
  if (const auto step = numbers_in(text, "#")) {
    names = {fmt::format("iter_{:07}", step->front()), fmt::format("global_step_{}", step->front())};
  } else if (text != "release") {
    fail("{} holds '{}', which is neither a number nor 'release'", tracker.string(), text);
  }
  for (const std::string& name : names) {
    if (is_folder(folder / name)) return folder / name;
  }
  fail("{} says {}, but there is no folder {} beside it", tracker.string(), text, fmt::join(names, " or "));
}

/// The step that is meant, if `folder` is a run's; or the snapshot, if it is a model's folder in the hub's cache.
std::optional<fs::path> find_step(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  if (std::ranges::binary_search(names, kTracker)) return tracked_step(folder);
  if (const fs::path branch = folder / "refs/main";
      is_present(branch) && std::ranges::none_of(names, is_checkpoint_file)) {
    return file_within(folder / "snapshots", read_word(branch), branch);
  }
  std::erase_if(names, [&](const std::string& name) { return !is_step(name) || !is_folder(folder / name); });
  // The newest could be half written, which is what the tracker is there to tell.
  if (names.size() > 1) {
    fail("{} has no {}, so name one of its steps: {}", folder.string(), kTracker, fmt::join(names, ", "));
  }
  if (names.empty()) return std::nullopt;
  return folder / names.front();
}

/// The step whose save this is, or whose actor or critic.
std::optional<fs::path> step_of(const fs::path& save) {
  for (const fs::path& folder : {normal_folder(save), normal_folder(save).parent_path()}) {
    if (is_step(folder.filename().string())) return folder;
  }
  return std::nullopt;
}

/// Not release or step 0, which training starts from.
bool is_trained(const fs::path& step) {
  return step.filename().string().find_first_of("123456789") != std::string::npos;
}

}  // namespace

RunFolder::RunFolder(const fs::path& folder) : levels_{folder}, root_(folder) {
  const std::string name = folder.filename().string();
  if (std::error_code error; !fs::exists(folder, error) && !error && !is_hub_file(name)) {
    fail("cannot read the folder {}: No such file or directory. For a model on the hub, run hf download first",
         folder.string());
  }
  if (is_hub_file(name) ? !is_folder(folder) : is_checkpoint_file(name) && is_present(folder)) {
    levels_ = {folder.has_parent_path() ? folder.parent_path() : "."};
    file_ = save() / folder.filename();
  } else {
    if (const std::optional<fs::path> step = find_step(folder)) levels_.push_back(*step);
    // The cache's other snapshots are other versions.
    if (save().parent_path() == folder / "snapshots") root_ = save();
    if (is_folder(save() / "actor")) levels_.push_back(save() / "actor");
  }
  for (fs::path above = normal_folder(levels_.front()); is_part_of_run(above.filename().string());) {
    const bool was_step = is_step(above.filename().string());
    above = above.parent_path();
    levels_.insert(levels_.begin(), above);
    if (was_step) break;
  }
}

std::vector<fs::path> RunFolder::weight_folders() const {
  std::vector<fs::path> folders{save()};
  for (const char* name : kWeightFolders) {
    if (is_folder(save() / name)) folders.push_back(save() / name);
  }
  return folders;
}

std::optional<std::pair<fs::path, Contents>> RunFolder::read(const Config& config) const {
  if (file_ && is_hub_file(file_->filename().string())) return {{save(), read_hub_file(*file_)}};
  for (const fs::path& folder : weight_folders()) {
    if (std::optional<Contents> contents = read_trainer_files(folder, config)) return {{folder, std::move(*contents)}};
  }
  for (const fs::path& folder : weight_folders()) {
    if (std::ranges::any_of(list_folder(folder), is_model_file)) return {{folder, read_model_files(folder)}};
  }
  return std::nullopt;
}

SearchScope RunFolder::search_scope(bool of_trainer_files) const {
  const std::optional<fs::path> step = step_of(save());
  SearchScope scope{root_};
  if (of_trainer_files) scope.superseded = weight_folders();
  if (step ? is_trained(*step) : of_trainer_files)
    scope.superseded.insert(scope.superseded.end(), levels_.begin(), levels_.end());
  if (!step || !is_trained(*step)) return scope;
  if (of_trainer_files) scope.exports = step;
  // The tracker has chosen among the steps.
  for (const std::string& name : list_folder(root_)) {
    if (is_step(name) && normal_folder(root_ / name) != *step && is_present(root_ / kTracker)) {
      scope.skipped.push_back(root_ / name);
    }
  }
  return scope;
}

std::optional<fs::path> RunFolder::find_assets() const {
  for (auto folder = levels_.rbegin(); folder != levels_.rend(); ++folder) {
    for (const fs::path& home : {*folder, *folder / "huggingface", *folder / "model/huggingface", *folder / "model"}) {
      if (is_present(home / "config.json")) return home;
    }
  }
  return std::nullopt;
}

std::optional<fs::path> RunFolder::find_adapter() const {
  for (const char* name : {"adapter_config.json", "lora_adapter", "adapter_checkpoint"}) {
    if (is_present(save() / name)) return save() / name;
  }
  return std::nullopt;
}

}  // namespace reshard::checkpoints
