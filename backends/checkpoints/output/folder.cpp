#include "backends/checkpoints/output/folder.h"

#include <algorithm>
#include <array>
#include <random>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/output/companions.h"
#include "backends/checkpoints/safetensors/reader.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

fs::path resolve(const fs::path& path) {
  if (path.empty()) fail("the output folder has no name");
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail_with<InputError>(error, "cannot use {} for output", path.string());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

bool is_mount_point(const fs::path& path) {
  struct stat own {};
  struct stat parent {};
  return ::stat(path.c_str(), &own) == 0 && ::stat(path.parent_path().c_str(), &parent) == 0 &&
         own.st_dev != parent.st_dev;
}

/// What the weights in `folder` say was copied beside them.
std::string recorded_digests(const fs::path& folder) {
  for (const std::string& name : list_folder(folder)) {
    if (name == "dp-0" || name == "pp-0") return recorded_digests(folder / name);
    if (name.ends_with(".safetensors")) return read_copied_digests(folder / name).value_or("");
  }
  return "";
}

/// Any small file may have been copied beside the weights, but a user's notes look no different. So such a file counts
/// only if it is part of a tokenizer, or is among the `copied` digests.
bool could_be_ours(const fs::path& path, const fs::path& entry, fs::file_status status, std::string_view copied) {
  const bool has_manifest = is_present(path / "reshard.json");
  const std::string name = entry.filename().string();
  if (fs::is_directory(status)) {
    return entry == kTemplatesFolder || (has_manifest && (numbers_in(name, "dp-#") || numbers_in(name, "pp-#")));
  }
  if (!fs::is_regular_file(status)) return false;
  if (has_manifest && numbers_in(name, "model-rank-#-part-#.safetensors")) return true;
  constexpr std::array kNames{"config.json", "reshard.json", "model.safetensors", "model.safetensors.index.json"};
  return std::ranges::find(kNames, entry.native()) != kNames.end() ||
         numbers_in(entry.native(), "model-#-of-#.safetensors") || is_usual_companion(entry) ||
         copied.find(digest_companions(path, {entry})) != std::string_view::npos;
}

/// Adds what `subfolder` of `path` holds to `entries`, each folder after its contents.
void list_ours(const fs::path& path, const fs::path& subfolder, std::string_view copied,
               std::vector<fs::path>& entries) {
  for (const std::string& name : list_folder(path / subfolder)) {
    const fs::path entry = subfolder / name;
    const fs::file_status status = fs::symlink_status(path / entry);
    if (!could_be_ours(path, entry, status, copied)) {
      fail("{} is in the way: --overwrite replaces only what reshard wrote, unchanged; move it, or name another folder",
           (path / entry).string());
    }
    if (fs::is_directory(status)) list_ours(path, entry, copied, entries);
    entries.push_back(entry);
  }
}

/// What would be lost at `path`. Throws InputError if that is not allowed.
std::vector<fs::path> entries_to_replace(const fs::path& path, const OutputFolder::Terms& terms) {
  if (!fs::exists(fs::symlink_status(path))) return {};
  if (!fs::is_directory(path)) fail("{} exists, and is not a folder", path.string());
  if (is_mount_point(path) || path == fs::current_path()) {
    fail("{} is a mount point or the current folder, so it cannot be replaced; name a new folder inside it",
         path.string());
  }
  const std::vector<std::string> names = list_folder(path);
  if (names.empty()) return {};
  for (const fs::path& input : terms.inputs) {
    if (is_within(resolve(input), path))
      fail("{} holds the input {}, so it cannot be the output", path.string(), input.string());
  }
  if (!terms.overwrite) fail("{} exists; name another folder, or replace it with --overwrite", path.string());
  std::vector<fs::path> entries;
  // Nor is a file lost if it is about to be written again as it is.
  list_ours(path, {}, recorded_digests(path) + terms.copied, entries);
  const bool has_weights = std::ranges::any_of(
      names, [](const std::string& name) { return name.ends_with(".safetensors") || name == "reshard.json"; });
  if (!has_weights || !fs::exists(path / "config.json")) {
    fail("{} is in the way: its folder is not a safetensors checkpoint, and --overwrite replaces nothing else",
         (path / names.front()).string());
  }
  return entries;
}

fs::path sibling(const fs::path& path, std::string_view purpose) {
  return fmt::format("{}.{}-{:08x}", path.string(), purpose, std::random_device()());
}

void move(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_with_errno("cannot rename {} to {}", from.string(), to.string());
}

/// Some file systems cannot sync a folder, and have no need to.
void sync_folder(const fs::path& path) {
  const Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& path, Terms terms)
    : path_(resolve(path)), draft_(sibling(path_, "partial")), terms_(std::move(terms)) {
  static_cast<void>(entries_to_replace(path_, terms_));
  fs::path existing = path_.parent_path();
  while (!fs::exists(existing)) existing = existing.parent_path();
  std::error_code error;
  // Some network file systems report no size at all.
  if (const fs::space_info space = fs::space(existing, error);
      !error && space.capacity > 0 && std::cmp_less(space.available, terms_.bytes)) {
    fail<SystemError>("{} needs {} MiB, but its disk has only {} MiB free", path_.string(),
                      ceil_div(terms_.bytes, std::int64_t{1} << 20), space.available >> 20);
  }
  if (!fs::create_directories(draft_, error))
    fail_with<InputError>(error, "cannot create a folder in {}", existing.string());
  // A folder that was private stays so. Not every file system has permissions.
  if (const fs::file_status before = fs::status(path_, error); fs::exists(before)) {
    fs::permissions(draft_, before.permissions() | fs::perms::owner_all, error);
  }
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  // The first needs no descriptor.
  if (!draft_.empty() && !fs::remove(draft_, ignored)) fs::remove_all(draft_, ignored);
}

void OutputFolder::commit() {
  sync_folder(draft_);
  // Files may have been put there since the start.
  const std::vector<fs::path> replaced = entries_to_replace(path_, terms_);
  fs::path old = draft_;
  if (replaced.empty()) {
    move(draft_, path_);
  } else if (::renameat2(AT_FDCWD, draft_.c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) != 0) {
    // Not every file system can swap two folders at once.
    old = sibling(path_, "old");
    move(path_, old);
    try {
      move(draft_, path_);
    } catch (const SystemError&) {
      move(old, path_);
      throw;
    }
  }
  draft_.clear();
  sync_folder(path_.parent_path());

  // One by one, so that a file which came in the last moment is left.
  std::error_code ignored;
  for (const fs::path& entry : replaced) fs::remove(old / entry, ignored);
  if (!replaced.empty()) fs::remove(old, ignored);
}

}  // namespace reshard::checkpoints
