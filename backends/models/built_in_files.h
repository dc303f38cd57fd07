#pragma once

#include <span>
#include <string_view>

namespace reshard {

/// A JSON file of families/ or version1/, compiled in.
struct BuiltInFile {
  std::string_view name;  ///< Without its folder and ".json".
  std::string_view folder;
  std::string_view text;
};

[[nodiscard]] std::span<const BuiltInFile> built_in_files();

}  // namespace reshard
