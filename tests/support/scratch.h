#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace reshard::test {

/// A path under tests/data.
[[nodiscard]] std::filesystem::path data(const std::string& relative);

[[nodiscard]] std::string read_bytes(const std::filesystem::path& path);
/// Replaces the file, if there is one.
void write_bytes(const std::filesystem::path& path, std::string_view bytes);

/// A new folder that is removed with all that it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

  /// Copies a folder of tests/data here, to be damaged, and returns the copy.
  [[nodiscard]] std::filesystem::path copy(const std::string& relative) const;

 private:
  std::filesystem::path path_;
};

}  // namespace reshard::test
