#include "backends/checkpoints/common/contents.h"

#include <algorithm>
#include <charconv>

#include <sys/resource.h>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {

namespace fs = std::filesystem;

void read_or_refuse(std::vector<StoredBuffer>& buffers, const fs::path& file, const std::string& name,
                    const std::function<std::vector<StoredBuffer>()>& read) {
  try {
    for (StoredBuffer& stored : read()) buffers.push_back(std::move(stored));
  } catch (const InputError& error) {
    buffers.push_back({{name, DType::u8, {0}, {}}, {}, fmt::format("{}: {}: {}", file.string(), name, error.what())});
  }
}

Box box_within(const Shape& shape, const Shape& offsets, const Shape& sizes) {
  static_cast<void>(element_count(shape));
  Box box(shape.size());
  for (std::size_t axis = 0; axis < std::max({shape.size(), offsets.size(), sizes.size()}); ++axis) {
    if (offsets.size() != shape.size() || sizes.size() != shape.size() || offsets[axis] < 0 || sizes[axis] < 0 ||
        (sizes[axis] > 0 && offsets[axis] > shape[axis] - sizes[axis])) {
      fail("a part of {} at {} does not lie within {}", to_string(sizes), to_string(offsets), to_string(shape));
    }
    // An empty part may be said to start past the end.
    if (sizes[axis] > 0) box[axis] = {offsets[axis], offsets[axis] + sizes[axis]};
  }
  return box;
}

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
  if (error) fail_with<InputError>(error, "cannot read the folder {}", folder.string());
  std::ranges::sort(names);
  return names;
}

fs::path normal_folder(const fs::path& folder) {
  std::error_code ignored;
  return (fs::absolute(folder, ignored) / "").lexically_normal().parent_path();
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::optional<std::vector<int>> numbers_in(std::string_view name, std::string_view pattern) {
  std::vector<int> numbers;
  for (const char wanted : pattern) {
    if (name.empty() || (wanted == '#' ? name.front() == '-' : name.front() != wanted)) return std::nullopt;
    std::size_t length = 1;
    if (wanted == '#') {
      const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), numbers.emplace_back());
      if (error != std::errc()) return std::nullopt;
      length = end - name.data();
    }
    name.remove_prefix(length);
  }
  return name.empty() ? std::optional(numbers) : std::nullopt;
}

void allow_open_files(std::size_t count, const fs::path& folder) {
  constexpr rlim_t kSpare = 16;
  rlimit limit{};
  // Two checkpoints may be open at once, and as many files again for output.
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || 4 * count + kSpare <= limit.rlim_cur) return;
  if (count + kSpare > limit.rlim_max) {
    fail("{} has {} files, but this process may open only {}; raise the limit with `ulimit -n`", folder.string(), count,
         limit.rlim_max);
  }
  limit.rlim_cur = limit.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) fail_with_errno("cannot raise the limit on open files");
}

}  // namespace reshard::checkpoints
