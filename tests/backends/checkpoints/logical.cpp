#include "tests/backends/checkpoints/logical.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "api/stored_model.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "support/models.h"
#include "support/scratch.h"
#include "support/shards.h"
#include "tests/backends/checkpoints/torch_writer.h"

namespace reshard::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

void place(const Piece& piece, std::int64_t size, std::string_view memory, Whole& whole, std::vector<bool>& seen) {
  for_each_element(piece, [&](std::int64_t to, std::int64_t from) {
    std::string value(memory.substr(from * size, size));
    if (piece.addend != 0) add_to_bf16(value.data(), piece.addend);
    if (seen[to] && whole.bytes.compare(to * size, size, value) != 0) {
      fail<std::logic_error>("two copies of element {} of {} differ", to, piece.tensor.name);
    }
    whole.bytes.replace(to * size, size, value);
    seen[to] = true;
  });
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

}  // namespace

Wholes assemble(const fs::path& folder, const checkpoints::OpenOptions& options) {
  const StoredModel model(folder, options);
  const Layout& layout = model.layout();
  Wholes wholes;
  std::map<std::string, std::vector<bool>> seen;
  for (const auto& [name, shape] : layout.tensors()) {
    wholes[name].shape = shape;
    seen[name].resize(element_count(shape));
  }
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const auto source = model.checkpoint().source(rank);
    const std::vector<Buffer> buffers = layout.buffers(rank);
    for (std::size_t index = 0; index < buffers.size(); ++index) {
      const Buffer& buffer = buffers[index];
      // A tensor without elements has no pieces.
      if (wholes.contains(buffer.name)) wholes[buffer.name].dtype = to_string(buffer.dtype);
      std::string memory(buffer.bytes(), '\0');
      source->read(index, 0, std::as_writable_bytes(std::span(memory)));
      for (const Piece& piece : buffer.pieces) {
        Whole& whole = wholes.at(piece.tensor.name);
        whole.dtype = to_string(buffer.dtype);
        whole.bytes.resize(element_count(whole.shape) * size_of(buffer.dtype));
        place(piece, size_of(buffer.dtype), memory, whole, seen.at(piece.tensor.name));
      }
    }
  }
  for (const auto& [name, elements] : seen) {
    if (std::count(elements.begin(), elements.end(), false) > 0) fail<std::logic_error>("{} has a gap", name);
  }
  return wholes;
}

Wholes load_wholes(const fs::path& folder) {
  const std::string file = read_bytes(folder / "model.safetensors");
  std::size_t length = 0;
  std::memcpy(&length, file.data(), 8);
  auto header = json::parse(file.substr(8, length)).get<json::object_t>();
  header.erase("__metadata__");
  Wholes wholes;
  for (const auto& [name, entry] : header) {
    const auto [begin, end] = entry["data_offsets"].get<std::pair<std::size_t, std::size_t>>();
    wholes[name] = {entry["dtype"], entry["shape"], file.substr(8 + length + begin, end - begin)};
  }
  return wholes;
}

void save_wholes(const fs::path& folder, const Wholes& wholes) {
  json header;
  std::string bytes;
  for (const auto& [name, whole] : wholes) {
    const std::size_t begin = bytes.size();
    bytes += whole.bytes;
    header[name] = {{"dtype", whole.dtype}, {"shape", whole.shape}, {"data_offsets", {begin, bytes.size()}}};
  }
  const std::string text = header.dump();
  write_bytes(folder / "model.safetensors", little_endian(text.size(), 8) + text + bytes);
}

std::string differences(const Wholes& got, const Wholes& wanted) {
  std::string names;
  for (const auto& [name, whole] : got) {
    if (!wanted.contains(name) || wanted.at(name) != whole) names += name + " ";
  }
  for (const auto& [name, whole] : wanted) {
    if (!got.contains(name)) names += name + " ";
  }
  return names;
}

void patch_json(const fs::path& path, std::string_view patch) {
  json document = json::parse(read_bytes(path));
  document.merge_patch(json::parse(patch));
  write_bytes(path, document.dump(2));
}

std::string without_checksums(std::string archive) {
  for (std::size_t at = archive.find("PK\1\2"); at != std::string::npos; at = archive.find("PK\1\2", at + 1)) {
    archive.replace(at + 16, 4, 4, '\0');
  }
  return archive;
}

void replace_in(const fs::path& path, std::string_view from, std::string_view to) {
  const std::string bytes = read_bytes(path);
  if (bytes.find(from) == std::string::npos) fail<std::logic_error>("{} has no '{}'", path.string(), from);
  write_bytes(path, without_checksums(replace_all(bytes, from, to)));
}

std::string refusal(const fs::path& folder, const checkpoints::OpenOptions& options) {
  try {
    const StoredModel model(folder, options);
  } catch (const InputError& error) {
    return replace_all(replace_all(error.what(), (folder / "").string(), ""), folder.string(), "FOLDER");
  }
  return "(it was accepted)";
}

}  // namespace reshard::test
