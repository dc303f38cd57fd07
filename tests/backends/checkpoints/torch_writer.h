#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <reshard/box.h>

// Writes what torch.save would, for the files that no trainer can be made to write: huge, odd or wrong ones.

namespace reshard::test {

/// Each of these returns the opcodes that put one value on a pickle's stack.
namespace py {

using Items = std::vector<std::string>;
using Entries = std::vector<std::pair<std::string, std::string>>;

[[nodiscard]] std::string integer(std::int64_t value);
[[nodiscard]] std::string text(std::string_view value);
[[nodiscard]] std::string global(std::string name);
[[nodiscard]] std::string tuple(const Items& items);
[[nodiscard]] std::string integers(const std::vector<std::int64_t>& values);
[[nodiscard]] std::string dict(const Entries& entries);
[[nodiscard]] std::string call(const std::string& function, const Items& arguments);
[[nodiscard]] std::string object(const std::string& type, const Entries& attributes);
/// A view of bytes into the record `data/0`.
[[nodiscard]] std::string tensor(const Shape& shape, const Strides& strides, std::int64_t offset = 0);
[[nodiscard]] std::string pickle(const std::string& value);

}  // namespace py

struct Record {
  std::string name;
  std::string bytes;
  std::int64_t hole = 0;  ///< How many zeros come before `bytes`. They take no room on disk.
};

/// Adds a zip64 archive to the end of a file, which need not exist, and returns where it lies.
Interval append_zip(const std::filesystem::path& path, const std::vector<Record>& records);

[[nodiscard]] std::string little_endian(std::uint64_t value, int width);

}  // namespace reshard::test
