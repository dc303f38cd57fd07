#include "backends/checkpoints/safetensors/reader.h"

#include <algorithm>
#include <bit>

#include "backends/checkpoints/safetensors/naming.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "every format that reshard reads is little-endian");

std::string header_of(const InputFile& file) {
  std::int64_t bytes = 0;
  file.read(0, std::as_writable_bytes(std::span(&bytes, 1)));
  if (bytes < 0 || bytes > kMaxSafetensorsHeaderBytes) {
    fail("{} is not a safetensors file: its header would have {} bytes, and the limit is {}", file.path().string(),
         static_cast<std::uint64_t>(bytes), kMaxSafetensorsHeaderBytes);
  }
  return file.read(kLengthBytes, bytes);
}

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

}  // namespace

std::vector<StoredBuffer> read_safetensors_file(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string header = header_of(*file);
  std::vector<StoredBuffer> tensors = within(path.string(), [&] { return read_header(header); });

  const std::int64_t start = kLengthBytes + std::ssize(header);
  std::int64_t end = start;
  for (auto& [buffer, place, refusal] : tensors) {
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

std::optional<std::string> read_safetensors_metadata(const InputFile& file, const char* key) {
  const std::string header = header_of(file);
  return within(file.path().string(), [&] {
    return reading_json([&] {
      const Json metadata = parse_json(header).value("__metadata__", Json());
      return metadata.contains(key) ? std::optional(metadata.at(key).get<std::string>()) : std::nullopt;
    });
  });
}

std::optional<std::string> read_copied_digests(const fs::path& path) try {
  return read_safetensors_metadata(InputFile(path), kCopiedKey);
} catch (const InputError&) {
  return std::nullopt;
}

}  // namespace reshard::checkpoints
