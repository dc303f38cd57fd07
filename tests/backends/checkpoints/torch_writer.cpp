#include "tests/backends/checkpoints/torch_writer.h"

#include <algorithm>
#include <fstream>
#include <numeric>

#include "interface/support/fail.h"

namespace reshard::test {

std::string little_endian(std::uint64_t value, int width) {
  std::string bytes;
  for (int index = 0; index < width; ++index, value >>= 8) bytes += static_cast<char>(value);
  return bytes;
}

namespace py {

std::string integer(std::int64_t value) { return "\x8a\x08" + little_endian(value, 8); }

std::string text(std::string_view value) { return ('X' + little_endian(value.size(), 4)).append(value); }

std::string global(std::string name) {
  name[name.rfind('.')] = '\n';
  return 'c' + name + '\n';
}

std::string tuple(const Items& items) { return std::accumulate(items.begin(), items.end(), std::string("(")) + 't'; }

std::string integers(const std::vector<std::int64_t>& values) {
  Items items(values.size());
  std::ranges::transform(values, items.begin(), integer);
  return tuple(items);
}

std::string dict(const Entries& entries) {
  std::string opcodes = "}(";
  for (const auto& [key, value] : entries) opcodes += text(key) + value;
  return opcodes + 'u';
}

std::string call(const std::string& function, const Items& arguments) {
  return global(function) + tuple(arguments) + 'R';
}

std::string object(const std::string& type, const Entries& attributes) {
  return call(type, {}) + dict(attributes) + 'b';
}

std::string tensor(const Shape& shape, const Strides& strides, std::int64_t offset) {
  const std::string storage = tuple({text("storage"), global("torch.ByteStorage"), text("0"), text("cpu"), integer(0)});
  return call("torch._utils._rebuild_tensor_v2",
              {storage + 'Q', integer(offset), integers(shape), integers(strides), integer(0), dict({})});
}

std::string pickle(const std::string& value) { return "\x80\x02" + value + '.'; }

}  // namespace py

namespace {

constexpr std::uint64_t kOverflow = 0xffff'ffff;

std::string zeros(int count) { return little_endian(0, count); }

std::string directory_entry(const std::string& name, std::uint64_t size, std::uint64_t header) {
  std::string extra;
  for (const std::uint64_t value : {size, size, header}) {
    if (value >= kOverflow) extra += little_endian(value, 8);
  }
  if (!extra.empty()) extra = little_endian(1, 2) + little_endian(extra.size(), 2) + extra;
  const auto narrow = [](std::uint64_t value) { return little_endian(std::min(value, kOverflow), 4); };
  return "PK\x01\x02" + zeros(16) + narrow(size) + narrow(size) + little_endian(name.size(), 2) +
         little_endian(extra.size(), 2) + zeros(10) + narrow(header) + name + extra;
}

std::string end_records(std::uint64_t count, std::uint64_t directory, std::uint64_t directory_bytes) {
  const auto wide = [](std::uint64_t value) { return little_endian(value, 8); };
  return "PK\x06\x06" + wide(44) + zeros(12) + wide(count) + wide(count) + wide(directory_bytes) + wide(directory) +
         "PK\x06\x07" + zeros(4) + wide(directory + directory_bytes) + little_endian(1, 4) +  //
         "PK\x05\x06" + zeros(4) + std::string(12, '\xff') + zeros(2);
}

}  // namespace

Interval append_zip(const std::filesystem::path& path, const std::vector<Record>& records) {
  std::ofstream(path, std::ios::app).close();
  std::ofstream file(path, std::ios::binary | std::ios::in | std::ios::ate);
  const std::int64_t start = file.tellp();
  const auto position = [&] { return std::int64_t{file.tellp()} - start; };
  std::string directory;
  for (const Record& record : records) {
    const std::string name = "archive/" + record.name;
    directory += directory_entry(name, record.hole + record.bytes.size(), position());
    file << "PK\x03\x04" << zeros(22) << little_endian(name.size(), 2) << zeros(2) << name;
    if (record.hole > 0) file.seekp(record.hole, std::ios::cur);
    file << record.bytes;
  }
  const std::string end = end_records(records.size(), position(), directory.size());
  if (!(file << directory << end << std::flush)) fail<SystemError>("cannot write {}", path.string());
  return {start, start + position()};
}

}  // namespace reshard::test
