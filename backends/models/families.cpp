#include "backends/models/families.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "backends/models/family_file.h"
#include "interface/support/fail.h"
#include "interface/support/file.h"

namespace reshard {
namespace {

constexpr const char* kVariable = "RESHARD_FAMILIES";
constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 20;

/// Paths, each with its file's text.
using Files = std::vector<std::pair<std::string, std::string>>;

Files users_files() {
  const char* list = std::getenv(kVariable);
  Files files;
  for (std::string_view rest = list == nullptr ? "" : list; !rest.empty();) {
    const std::string path(rest.substr(0, rest.find(':')));
    rest.remove_prefix(std::min(rest.size(), path.size() + 1));
    if (!path.empty()) files.emplace_back(path, read_text(path, kMaxFileBytes));
  }
  return files;
}

std::vector<Family> make_table(const Files& files) {
  std::vector<Family> table;
  read_family_file(built_in_family_file(), Author::reshard, table);
  for (const auto& file : files) within(file.first, [&] { read_family_file(file.second, Author::user, table); });
  return table;
}

}  // namespace

std::span<const Family> families() {
  // Models point into these, so a table is kept even after its files have changed.
  static std::map<Files, const std::vector<Family>> tables;
  static std::mutex mutex;
  return within(kVariable, [] {
    const Files files = users_files();
    const std::scoped_lock lock(mutex);
    const auto known = tables.find(files);
    return std::span((known != tables.end() ? known : tables.emplace(files, make_table(files)).first)->second);
  });
}

}  // namespace reshard
