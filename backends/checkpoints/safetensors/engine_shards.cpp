#include "backends/checkpoints/safetensors/engine_shards.h"

#include <map>

#include "backends/checkpoints/safetensors/reader.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifest = "reshard.json";
constexpr std::int64_t kMaxManifestBytes = std::int64_t{256} << 20;

std::vector<StoredBuffer> read_rank(const fs::path& folder, const Layout& layout, const Naming& naming, int rank) {
  const auto file = [&](std::size_t part) { return naming.engine_file(rank, layout.ranks(), part); };
  std::map<std::string, StoredBuffer> found;
  std::size_t parts = 0;
  for (; parts == 0 || is_present(folder / file(parts)); ++parts) {
    const fs::path path = folder / file(parts);
    if (const auto own = read_safetensors_metadata(InputFile(path), kOwnNameKey); own && *own != file(parts).string()) {
      fail("{} was written as {}; give each file its own name again", path.string(), *own);
    }
    for (StoredBuffer& stored : read_safetensors_file(path)) {
      const std::string name = stored.buffer.name;
      if (!found.emplace(name, std::move(stored)).second) fail("{}: rank {} has {} twice", folder.string(), rank, name);
    }
  }

  std::vector<StoredBuffer> buffers;
  for (Buffer& buffer : layout.buffers(rank)) {
    const auto node = found.extract(buffer.name);
    if (!node && buffer.bytes() == 0) continue;
    if (!node) {
      fail("{}: no file of rank {} holds {}; is {} missing?", folder.string(), rank, buffer.name, file(parts).string());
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
  for (const std::string& name : naming.ones_of(rank, layout.ranks())) found.erase(name);
  if (!found.empty()) {
    fail("{} holds {}, which {} does not list", found.begin()->second.place.file->path().string(), found.begin()->first,
         kManifest);
  }
  return buffers;
}

Naming read_naming(const Json& manifest, int ranks) {
  const std::int64_t dp = as_integer(manifest.value("dp", Json(1)));
  const std::int64_t pp = as_integer(manifest.value("pp", Json(1)));
  if (dp < 1 || pp < 1 || ranks % dp != 0 || ranks / dp % pp != 0)
    fail("dp={} x pp={} does not divide the {} ranks", dp, pp, ranks);
  Naming naming{true, static_cast<int>(dp), static_cast<int>(pp)};
  if (manifest.contains("ones")) reading_json([&] { manifest.at("ones").get_to(naming.ones); });
  if (!naming.ones.empty() && std::ssize(naming.ones) != pp)
    fail("ones has {} lists for pp={}", naming.ones.size(), pp);
  return naming;
}

}  // namespace

fs::path Naming::engine_file(int rank, int ranks, std::size_t part) const {
  const int in_a_folder = ranks / dp / pp;
  fs::path path;
  if (dp > 1) path /= fmt::format("dp-{}", rank / in_a_folder / pp);
  if (pp > 1) path /= fmt::format("pp-{}", rank / in_a_folder % pp);
  return path / fmt::format("model-rank-{}-part-{}.safetensors", rank % in_a_folder, part);
}

std::span<const std::string> Naming::ones_of(int rank, int ranks) const {
  if (ones.empty()) return {};
  return ones[rank / (ranks / dp / pp) % pp];
}

void write_shard_manifest(const fs::path& folder, const Layout& layout, const Naming& naming, std::string_view spec) {
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const fs::path subfolder = (folder / naming.engine_file(rank, layout.ranks(), 0)).parent_path();
    std::error_code error;
    fs::create_directories(subfolder, error);
    if (error) fail_with(error, "cannot create {}", subfolder.string());
  }
  // The manifest is a stored layout with more fields. The spec is for people to read.
  std::string fields = fmt::format("\"spec\":{},", Json(spec).dump());
  if (naming.dp * naming.pp > 1) fields += fmt::format("\"dp\":{},\"pp\":{},", naming.dp, naming.pp);
  if (!naming.ones.empty()) fields += fmt::format("\"ones\":{},", Json(naming.ones).dump());
  write_file(folder / kManifest, layout.to_json().insert(1, fields) + '\n');
}

std::optional<std::string> read_shard_spec(const fs::path& folder) {
  if (!is_present(folder / kManifest)) return std::nullopt;
  const Json manifest = parse_json(read_text(folder / kManifest, kMaxManifestBytes));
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
  const std::string text = read_text(manifest, kMaxManifestBytes);
  const Layout layout = within(manifest.string(), [&] { return Layout::from_json(text); });
  const Naming naming = within(manifest.string(), [&] { return read_naming(parse_json(text), layout.ranks()); });
  return {kEngineShardsFormat, layout.ranks(), [=](int rank) { return read_rank(folder, layout, naming, rank); }};
}

}  // namespace reshard::checkpoints
