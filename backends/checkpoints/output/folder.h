#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace reshard::checkpoints {

/// An OutputFolder appears complete or not at all. It is filled under another name beside its place, and
/// removed unless it is committed.
class OutputFolder {
 public:
  struct Terms {
    /// Replace an earlier checkpoint at the path, if it has nothing but what we could have written.
    bool overwrite = false;
    std::int64_t bytes = 0;                          ///< The room that it will take.
    std::vector<std::filesystem::path> inputs = {};  ///< What must not be replaced along with it.
    std::string copied = {};                         ///< The digest_companions() of the small files that it will have.
  };

  /// Throws InputError if `path` cannot be used, and SystemError if the disk has too little room.
  OutputFolder(const std::filesystem::path& path, Terms terms);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Where to write.
  [[nodiscard]] const std::filesystem::path& draft() const { return draft_; }
  [[nodiscard]] const std::string& copied() const { return terms_.copied; }

  /// The files in it must already be on disk. Throws InputError if the path can no longer be used.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  Terms terms_;
};

}  // namespace reshard::checkpoints
