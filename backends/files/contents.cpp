#include "backends/files/contents.h"

#include <algorithm>

#include "interface/fail.h"

namespace reshard::files {

namespace fs = std::filesystem;

fs::path file_within(const fs::path& folder, std::string_view name, const fs::path& named_in) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.has_root_path() ||
      std::ranges::any_of(relative, [](const fs::path& step) { return step == ".."; })) {
    fail("{} names the file '{}', which is not inside the checkpoint", named_in.string(), name);
  }
  return folder / relative;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) fail("cannot read the folder {}: {}", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

}  // namespace reshard::files
