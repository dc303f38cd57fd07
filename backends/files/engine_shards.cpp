#include "backends/files/engine_shards.h"

#include <map>

#include "backends/files/safetensors_reader.h"
#include "backends/files/safetensors_writer.h"
#include "interface/geometry.h"
#include "interface/json.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifest = "reshard.json";
constexpr std::int64_t kMaxManifestBytes = std::int64_t{256} << 20;

std::vector<StoredBuffer> read_rank(const fs::path& folder, const Layout& layout, int rank) {
  std::map<std::string, StoredBuffer> found;
  std::size_t parts = 0;
  for (; parts == 0 || is_present(folder / engine_file_name(rank, parts)); ++parts) {
    for (StoredBuffer& stored : read_safetensors_file(folder / engine_file_name(rank, parts))) {
      const std::string name = stored.buffer.name;
      if (!found.emplace(name, std::move(stored)).second) fail("{}: rank {} has {} twice", folder.string(), rank, name);
    }
  }

  std::vector<StoredBuffer> buffers;
  for (Buffer& buffer : layout.buffers(rank)) {
    const auto node = found.extract(buffer.name);
    if (!node && buffer.bytes() == 0) continue;
    if (!node) {
      fail("{}: no file of rank {} holds {}; is {} missing?", folder.string(), rank, buffer.name,
           engine_file_name(rank, parts));
    }
    const Buffer& stored = node.mapped().buffer;
    const Place& place = node.mapped().place;
    if (stored.dtype != buffer.dtype || stored.shape != buffer.shape) {
      fail("{}: {} is {} of {}, but {} says {} of {}", place.file->path().string(), buffer.name,
           to_string(stored.shape), to_string(stored.dtype), kManifest, to_string(buffer.shape),
           to_string(buffer.dtype));
    }
    buffers.push_back({std::move(buffer), place});
  }
  if (!found.empty()) {
    fail("{} holds {}, which {} does not list", found.begin()->second.place.file->path().string(), found.begin()->first,
         kManifest);
  }
  return buffers;
}

}  // namespace

void write_shard_manifest(const fs::path& folder, const Layout& layout, std::string_view spec) {
  // The manifest is a stored layout with one more field, for people to read.
  write_file(folder / kManifest, layout.to_json().insert(1, fmt::format("\"spec\":{},", Json(spec).dump())) + '\n');
}

std::optional<std::string> read_shard_spec(const fs::path& folder) {
  if (!is_present(folder / kManifest)) return std::nullopt;
  const Json manifest = parse_json(InputFile(folder / kManifest).read_all(kMaxManifestBytes));
  const auto spec = manifest.find("spec");
  return spec != manifest.end() && spec->is_string() ? std::optional(spec->get<std::string>()) : std::nullopt;
}

bool is_engine_shard_file(std::string_view name) {
  return name == kManifest || numbers_in(name, "model-rank-#-part-#.safetensors");
}

Contents read_engine_shards(const fs::path& folder) {
  const fs::path manifest = folder / kManifest;
  if (!is_present(manifest)) {
    fail("{} has engine shards but no {}, and nothing else says how they were cut", folder.string(), kManifest);
  }
  const std::string text = InputFile(manifest).read_all(kMaxManifestBytes);
  const Layout layout = within(manifest.string(), [&] { return Layout::from_json(text); });
  return {kEngineShardsFormat, layout.ranks(), [folder, layout](int rank) { return read_rank(folder, layout, rank); }};
}

}  // namespace reshard::files
