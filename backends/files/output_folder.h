#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace reshard::files {

/// A folder that appears complete or not at all. It is filled under another name beside its place, and
/// removed unless it is committed.
class OutputFolder {
 public:
  struct Terms {
    /// Replace an earlier checkpoint at the path. No other folder is ever replaced, unless it is empty.
    bool overwrite = false;
    std::int64_t bytes = 0;                              ///< The room that it will take.
    std::span<const std::filesystem::path> inputs = {};  ///< What must not be replaced along with it.
  };

  /// Throws InputError if `path` cannot be used, and SystemError if the disk has too little room.
  OutputFolder(const std::filesystem::path& path, const Terms& terms);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Where to write.
  [[nodiscard]] const std::filesystem::path& draft() const { return draft_; }

  /// The files in it must already be on disk.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  bool replaces_ = false;
};

}  // namespace reshard::files
