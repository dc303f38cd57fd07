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
std::string read_word(const fs::path& path) { return std::string(trimmed(read_text(path, kMaxTrackerBytes))); }

fs::path tracked_step(const fs::path& folder) {
  const fs::path tracker = folder / kTracker;
  const std::string text = read_word(tracker);
  std::vector<std::string> names{text};
  if (const auto step = numbers_in(text, "#")) {
    names = {fmt::format("iter_{:07}", step->front()), fmt::format("global_step_{}", step->front())};
  } else if (text != "release") {
    fail("{} holds '{}', which is neither a number nor 'release'", tracker.string(), text);
  }
  if (text == "release") {
    for (const std::string& name : list_folder(folder)) {
      if (name == text || !is_step(name)) continue;
      fail("{} says release, which training starts from, but there is {} too; name one of the two", tracker.string(),
           name);
    }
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
  const bool is_trained = std::ranges::any_of(names, is_trainer_file);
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
  if (is_trained) {
    fail("{} holds a trainer's files, and so may {}; name the latter, or move it away", folder.string(),
         (folder / names.front()).string());
  }
  return folder / names.front();
}

/// A folder that cannot be listed has nothing that we could have read.
std::vector<std::string> names_in(const fs::path& folder) {
  try {
    return list_folder(folder);
  } catch (const InputError&) {
    return {};
  }
}

/// What other trainers call their steps. They may write the final model beside those, so neither wins.
bool is_other_step(std::string_view name) {
  constexpr std::array kPatterns{"checkpoint-#", "checkpoint_#", "step-#",      "step_#",
                                 "epoch-#",      "epoch_#",      "global_step#"};
  return is_step(name) ||
         std::ranges::any_of(kPatterns, [&](const char* pattern) { return numbers_in(name, pattern).has_value(); });
}

/// Such as checkpoint-final or global_step500_hf. These count only if they hold weights.
bool begins_like_save(std::string_view name) {
  constexpr std::array kPrefixes{"global_step", "checkpoint", "ckpt", "step", "epoch", "iter", "final", "best", "last"};
  return std::ranges::any_of(kPrefixes, [&](const char* prefix) { return name.starts_with(prefix); });
}

/// Under DeepSpeed, transformers keeps the optimizer of checkpoint-N in its global_stepN.
bool is_state_of(const fs::path& folder, const std::string& name) {
  const auto step = numbers_in(name, "global_step#");
  return step && step == numbers_in(normal_folder(folder).filename().string(), "checkpoint-#");
}

/// A folder that is named like a save, up to `depth` levels below `folder`; or, with `by_any_name`, one with a
/// trainer's files that is not in `tried`.
std::optional<fs::path> find_other_save(const fs::path& folder, int depth, const std::vector<fs::path>& tried,
                                        bool by_any_name) {
  for (const std::string& name : names_in(folder)) {
    const fs::path path = folder / name;
    // An optimizer's state and a trainer's own are saved in the same formats as weights.
    if (name.starts_with('.') || name.starts_with("optim") || name == "extra" || !is_folder(path)) continue;
    if (is_state_of(folder, name)) continue;
    const std::vector<std::string> inside = names_in(path);
    if (is_other_step(name) && !inside.empty()) return path;
    const bool is_trained = std::ranges::any_of(inside, is_trainer_file);
    if (begins_like_save(name) && (is_trained || std::ranges::any_of(inside, is_hub_file))) return path;
    if (by_any_name && is_trained && std::ranges::count(tried, path) == 0) return path;
    if (auto deeper = depth > 1 ? find_other_save(path, depth - 1, tried, by_any_name) : std::nullopt) return deeper;
  }
  return std::nullopt;
}

}  // namespace

RunFolder::RunFolder(const fs::path& folder) : way_{folder} {
  if (is_hub_file(folder.filename().string()) && !is_folder(folder)) {
    way_ = {folder.has_parent_path() ? folder.parent_path() : "."};
    file_ = save() / folder.filename();
  } else {
    if (const std::optional<fs::path> step = find_step(folder)) way_.push_back(*step);
    if (is_folder(save() / "actor")) way_.push_back(save() / "actor");
  }
  for (fs::path above = normal_folder(way_.front()); is_part_of_run(above.filename().string());) {
    const bool was_step = is_step(above.filename().string());
    above = above.parent_path();
    way_.insert(way_.begin(), above);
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
  if (file_) return {{save(), read_hub_file(*file_)}};
  std::vector<fs::path> folders = weight_folders();
  for (const fs::path& folder : folders) {
    std::optional<Contents> contents = read_trainer_files(folder, config);
    if (!contents) continue;
    // A critic or a reference model beside it is no later save.
    if (const std::optional<fs::path> other = find_other_save(save(), 3, folders, /*by_any_name=*/false)) {
      fail(
          "the weights in {} may be those that the training started from, as there is {} too; name that, or move it "
          "away",
          folder.string(), other->string());
    }
    return {{folder, std::move(*contents)}};
  }
  std::erase_if(folders,
                [](const fs::path& folder) { return std::ranges::none_of(list_folder(folder), is_model_file); });
  if (folders.empty()) return std::nullopt;
  const std::optional<fs::path> other =
      folders.size() > 1 ? folders[1] : find_other_save(save(), 3, weight_folders(), /*by_any_name=*/true);
  if (other && std::ranges::any_of(list_folder(folders.front()), is_hub_file)) {
    fail("the weights in {} may be those that the training started from, as there is {} too; name that, or else {}",
         folders.front().string(), other->string(), choose_hub_file(folders.front()).string());
  }
  return {{folders.front(), read_model_files(folders.front())}};
}

std::optional<fs::path> RunFolder::find_assets() const {
  for (auto folder = way_.rbegin(); folder != way_.rend(); ++folder) {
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
