#include <algorithm>
#include <map>

#include "backends/checkpoints/safetensors/reader.h"
#include "backends/models/model.h"
#include "backends/trainers/fsdp/checkpoint/readers.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

/// Each buffer has one piece, whose tensor is taken to end where the piece does.
std::vector<StoredBuffer> read_parts(const fs::path& path) {
  std::vector<StoredBuffer> parts = read_safetensors_file(path);
  const std::optional<std::string> text = read_safetensors_metadata(InputFile(path), "DCP_SHARDING_INFO");
  if (!text) fail("{} has no DCP_SHARDING_INFO", path.string());
  const Json sharding = within(path.string(), [&] { return parse_json(*text); });
  // An empty part may be said to start anywhere.
  std::erase_if(parts, [](const StoredBuffer& part) { return part.buffer.bytes() == 0; });
  for (StoredBuffer& part : parts) {
    Buffer& buffer = part.buffer;
    buffer = within(fmt::format("{}: {}", path.string(), buffer.name), [&] {
      const Shape offsets = reading_json([&] { return as_integers(sharding.at(buffer.name).at("saved_offsets")); });
      Shape ends = buffer.shape;
      for (std::size_t axis = 0; axis < std::min(ends.size(), offsets.size()); ++axis) {
        ends[axis] += std::clamp<std::int64_t>(offsets[axis], 0, kMaxElements);
      }
      return Buffer::holding({buffer.name, ends}, box_within(ends, offsets, buffer.shape), buffer.dtype);
    });
  }
  return parts;
}

/// The smallest shapes that hold every part.
std::map<std::string, Shape> whole_shapes(const std::vector<fs::path>& files) {
  std::map<std::string, Shape> shapes;
  for (const fs::path& path : files) {
    for (const StoredBuffer& part : read_parts(path)) {
      const auto& [name, ends] = part.buffer.pieces.front().tensor;
      Shape& shape = shapes.try_emplace(name, ends).first->second;
      if (shape.size() != ends.size()) {
        fail("{}: {} has {} axes, but {} in an earlier file", path.string(), name, ends.size(), shape.size());
      }
      std::ranges::transform(shape, ends, shape.begin(), std::ranges::max);
      within(fmt::format("{}: {}", path.string(), part.buffer.name), [&] { return element_count(shape); });
    }
    if (shapes.size() > kMaxTensors) {
      fail("{} brings the checkpoint past the limit of {} tensors", path.string(), kMaxTensors);
    }
  }
  return shapes;
}

}  // namespace

bool is_dcp_safetensors_file(std::string_view name) {
  return numbers_in(name, "shard-#-model-#-of-#.safetensors").has_value();
}

std::optional<Contents> read_dcp_safetensors(const fs::path& folder, const Config& config) {
  if (find_language_model(config) == nullptr) {
    fail(
        "{} holds shards from HuggingFaceStorageWriter, which record no whole shapes, and reshard cannot tell them "
        "from {} for this architecture; save with enable_consolidation=True, or with DCP's default writer",
        folder.string(), config.origin());
  }
  std::vector<fs::path> files;
  for (const std::string& name : list_folder(folder)) {
    if (is_dcp_safetensors_file(name)) files.push_back(folder / name);
  }
  const std::map<std::string, Shape> shapes = whole_shapes(files);
  const auto read = [files, shapes](int rank) {
    std::vector<StoredBuffer> parts = read_parts(files[rank]);
    for (StoredBuffer& part : parts) part.buffer.pieces.front().tensor.shape = shapes.at(part.buffer.name);
    return parts;
  };
  Contents contents{"dcp-safetensors", static_cast<int>(files.size()), read, true};
  for (const auto& [name, shape] : shapes) contents.tensors.push_back({name, shape});
  return contents;
}

}  // namespace reshard::checkpoints
