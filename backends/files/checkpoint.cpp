#include "backends/files/checkpoint.h"

#include "backends/files/engine_shards.h"
#include "backends/files/hub_names.h"
#include "backends/files/safetensors_reader.h"
#include "interface/fail.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

class FileSource final : public ReadableSource {
 public:
  FileSource(Layout layout, int rank, std::vector<Place> places)
      : layout_(std::move(layout)), rank_(rank), places_(std::move(places)) {}

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }

  void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const override {
    const Place& place = places_.at(buffer);
    place.file->read(place.offset + offset, into);
  }

 private:
  Layout layout_;
  int rank_;
  std::vector<Place> places_;
};

Contents read_contents(const fs::path& folder) {
  static_cast<void>(list_folder(folder));
  if (std::optional<Contents> contents = read_engine_shards(folder)) return std::move(*contents);
  if (std::optional<Contents> contents = read_safetensors(folder)) return std::move(*contents);
  fail("{} has neither model.safetensors nor model.safetensors.index.json", folder.string());
}

Config read_config(const fs::path& folder, const OpenOptions& options) {
  if (!options.config && !fs::exists(folder / "config.json")) {
    fail("{} has no config.json; name one with --config", folder.string());
  }
  return Config::read(options.config.value_or(folder));
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& folder, const OpenOptions& options) {
  Contents contents = read_contents(folder);
  Config config = read_config(folder, options);
  use_hub_names(contents, config);

  std::vector<std::vector<Buffer>> buffers(contents.ranks.size());
  std::vector<std::vector<Place>> places(contents.ranks.size());
  for (std::size_t rank = 0; rank < contents.ranks.size(); ++rank) {
    for (auto& [buffer, place] : contents.ranks[rank]) {
      place.file->require(place.offset, buffer.bytes());
      buffers[rank].push_back(std::move(buffer));
      places[rank].push_back(std::move(place));
    }
  }
  Layout layout = within(folder.string(), [&] { return Layout(buffers); });
  if (layout.tensors().empty()) fail("{} holds no tensors", folder.string());
  return {std::move(contents.format), std::move(config), folder, std::move(layout), std::move(places)};
}

std::unique_ptr<ReadableSource> Checkpoint::source(int rank) const {
  return std::make_unique<FileSource>(layout, rank, places.at(rank));
}

}  // namespace reshard::files
