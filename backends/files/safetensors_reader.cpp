#include "backends/files/safetensors_reader.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "interface/geometry.h"
#include "interface/json.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "every format that reshard reads is little-endian");

constexpr std::int64_t kLengthBytes = 8;

StoredBuffer read_entry(const std::string& name, const Json& entry) {
  const Tensor tensor{name, as_integers(entry.at("shape"))};
  Buffer buffer = Buffer::holding(tensor, whole(tensor.shape), parse_dtype(entry.at("dtype").get<std::string>()));
  const std::int64_t bytes = buffer.bytes();
  const std::vector<std::int64_t> range = as_integers(entry.at("data_offsets"));
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0] || range[1] - range[0] != bytes) {
    fail("{} of {} takes {} bytes, but its data_offsets are {}", to_string(tensor.shape), to_string(buffer.dtype),
         bytes, to_string(range));
  }
  return {std::move(buffer), {nullptr, range[0]}};
}

std::vector<StoredBuffer> read_header(std::string_view text) {
  const Json header = parse_json(text);
  if (!header.is_object()) fail("the header is not a JSON object");
  std::vector<StoredBuffer> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    tensors.push_back(
        within(item.key(), [&] { return reading_json([&] { return read_entry(item.key(), item.value()); }); }));
  }
  std::ranges::stable_sort(tensors, {},
                           [](const StoredBuffer& t) { return std::pair(t.place.offset, t.buffer.bytes()); });
  return tensors;
}

std::vector<StoredBuffer> read_indexed(const fs::path& folder, const fs::path& index) {
  const std::string text = InputFile(index).read_all(kMaxSafetensorsHeaderBytes);
  auto unseen = within(index.string(), [&] {
    return reading_json([&] { return parse_json(text).at("weight_map").get<std::map<std::string, std::string>>(); });
  });
  std::set<std::string> files;
  for (const auto& [tensor, file] : unseen) files.insert(file);

  std::vector<StoredBuffer> tensors;
  for (const std::string& file : files) {
    for (StoredBuffer& tensor : read_safetensors_file(file_within(folder, file, index))) {
      const auto entry = unseen.find(tensor.buffer.name);
      if (entry == unseen.end() || entry->second != file) {
        fail("{} holds {}, which {} does not list there", (folder / file).string(), tensor.buffer.name, index.string());
      }
      unseen.erase(entry);
      tensors.push_back(std::move(tensor));
    }
  }
  if (!unseen.empty()) {
    fail("{} lists {} in {}, which does not hold it", index.string(), unseen.begin()->first, unseen.begin()->second);
  }
  return tensors;
}

}  // namespace

std::vector<StoredBuffer> read_safetensors_file(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  std::int64_t header_bytes = 0;
  file->read(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes < 0 || header_bytes > kMaxSafetensorsHeaderBytes) {
    fail("{} is not a safetensors file: its header would have {} bytes, and the limit is {}", path.string(),
         static_cast<std::uint64_t>(header_bytes), kMaxSafetensorsHeaderBytes);
  }
  const std::string header = file->read(kLengthBytes, header_bytes);
  std::vector<StoredBuffer> tensors = within(path.string(), [&] { return read_header(header); });

  const std::int64_t start = kLengthBytes + header_bytes;
  std::int64_t end = start;
  for (auto& [buffer, place] : tensors) {
    if (place.offset != end - start) {
      fail("{}: {} starts at byte {} of the data, but what comes before it ends at {}", path.string(), buffer.name,
           place.offset, end - start);
    }
    file->require(end, buffer.bytes());
    place = {file, end};
    end += buffer.bytes();
  }
  if (end != file->size()) fail("{} has {} bytes after its last tensor", path.string(), file->size() - end);
  return tensors;
}

std::optional<Contents> read_safetensors(const fs::path& folder) {
  // transformers prefers the single file too. A dangling link counts, so that it is reported.
  const auto present = [](const fs::path& path) { return fs::exists(fs::symlink_status(path)); };
  Contents contents{"safetensors", {}};
  if (const fs::path single = folder / "model.safetensors"; present(single)) {
    contents.ranks.push_back(read_safetensors_file(single));
  } else if (const fs::path index = folder / "model.safetensors.index.json"; present(index)) {
    contents.ranks.push_back(read_indexed(folder, index));
  } else {
    return std::nullopt;
  }
  return contents;
}

}  // namespace reshard::files
