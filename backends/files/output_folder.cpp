#include "backends/files/output_folder.h"

#include <algorithm>
#include <random>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backends/files/contents.h"
#include "interface/fail.h"
#include "interface/geometry.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

fs::path resolve(const fs::path& path) {
  if (path.empty()) fail("the output folder has no name");
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail("cannot use {} for output: {}", path.string(), error.message());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool is_mount_point(const fs::path& path) {
  struct stat own {};
  struct stat parent {};
  return ::stat(path.c_str(), &own) == 0 && ::stat(path.parent_path().c_str(), &parent) == 0 &&
         own.st_dev != parent.st_dev;
}

/// Whether something at `path` would be lost. Throws InputError if that is not allowed.
bool would_replace(const fs::path& path, const OutputFolder::Terms& terms) {
  if (!fs::exists(fs::symlink_status(path))) return false;
  if (!fs::is_directory(path)) fail("{} exists, and is not a folder", path.string());
  if (is_mount_point(path) || path == fs::current_path()) {
    fail("{} is a mount point or the current folder, so it cannot be replaced; name a new folder inside it",
         path.string());
  }
  const std::vector<std::string> names = list_folder(path);
  if (names.empty()) return false;
  for (const fs::path& input : terms.inputs) {
    if (is_within(resolve(input), path))
      fail("{} holds the input {}, so it cannot be the output", path.string(), input.string());
  }
  if (!terms.overwrite) fail("{} exists; name another folder, or replace it with --overwrite", path.string());
  const bool has_weights = std::ranges::any_of(
      names, [](const std::string& name) { return name.ends_with(".safetensors") || name == "reshard.json"; });
  if (!has_weights || !fs::exists(path / "config.json")) {
    fail("{} is not a safetensors checkpoint, and --overwrite replaces nothing else", path.string());
  }
  return true;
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

OutputFolder::OutputFolder(const fs::path& path, const Terms& terms)
    : path_(resolve(path)), draft_(sibling(path_, "partial")), replaces_(would_replace(path_, terms)) {
  fs::path existing = path_.parent_path();
  while (!fs::exists(existing)) existing = existing.parent_path();
  std::error_code error;
  // Some network file systems report no size at all.
  if (const fs::space_info space = fs::space(existing, error);
      !error && space.capacity > 0 && std::cmp_less(space.available, terms.bytes)) {
    fail<SystemError>("{} needs {} MiB, but its disk has only {} MiB free", path_.string(),
                      ceil_div(terms.bytes, std::int64_t{1} << 20), space.available >> 20);
  }
  if (!fs::create_directories(draft_, error))
    fail("cannot create a folder in {}: {}", existing.string(), error.message());
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (!draft_.empty()) fs::remove_all(draft_, ignored);
}

void OutputFolder::commit() {
  sync_folder(draft_);
  if (!replaces_) {
    move(draft_, path_);
    draft_.clear();
  } else if (::renameat2(AT_FDCWD, draft_.c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) != 0) {
    // Not every file system can swap two folders at once.
    const fs::path old = sibling(path_, "old");
    move(path_, old);
    move(draft_, path_);
    draft_ = old;
  }
  // If there was an earlier checkpoint, it is the draft now, and goes with this object.
  sync_folder(path_.parent_path());
}

}  // namespace reshard::files
