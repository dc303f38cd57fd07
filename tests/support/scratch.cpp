#include "support/scratch.h"

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "interface/support/fail.h"

namespace reshard::test {

namespace fs = std::filesystem;

fs::path data(const std::string& relative) { return fs::path(RESHARD_TEST_DATA) / relative; }

std::string read_bytes(const fs::path& path) {
  std::string bytes(fs::file_size(path), '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    fail<SystemError>("cannot read {}", path.string());
  }
  return bytes;
}

void write_bytes(const fs::path& path, std::string_view bytes) {
  if (!std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes))) {
    fail<SystemError>("cannot write {}", path.string());
  }
}

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "reshard-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) fail_with_errno("cannot create {}", pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Scratch::copy(const std::string& relative) const {
  fs::path target = path_ / fs::path(relative).filename();
  fs::copy(data(relative), target, fs::copy_options::recursive);
  return target;
}

}  // namespace reshard::test
