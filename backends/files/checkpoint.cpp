#include "backends/files/checkpoint.h"

#include <algorithm>
#include <cstring>

#include "backends/files/catalogue.h"
#include "backends/files/formats.h"
#include "backends/files/hub_names.h"
#include "backends/files/lora_adapter.h"
#include "backends/files/run_folder.h"
#include "backends/files/selection.h"
#include "backends/files/tied_head.h"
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
    if (place.value) {
      std::memcpy(into.data(), &*place.value, into.size());
      return;
    }
    place.file->read(place.offset + offset, into);
  }

 private:
  Layout layout_;
  int rank_;
  std::vector<Place> places_;
};

[[noreturn]] void fail_for_no_weights(const RunFolder& run) {
  if (const std::optional<fs::path> adapter = run.find_adapter()) {
    fail("{} is a PEFT adapter with no model; convert its base, and give this to --lora", adapter->string());
  }
  fail(
      "{} holds no weights: no model.safetensors or pytorch_model.bin (or an index of them), "
      "model_world_size_*_rank_*.pt, mp_rank_* or distributed checkpoint",
      run.save().string());
}

Config read_config(const RunFolder& run, const OpenOptions& options) {
  if (const std::optional<fs::path> path = options.config ? options.config : run.find_assets())
    return Config::read(*path);
  // A folder that is no checkpoint at all should be told that, rather than asked for a config.
  for (const fs::path& folder : run.weight_folders()) {
    if (std::ranges::none_of(list_folder(folder), is_checkpoint_file)) continue;
    fail("{} has no config.json; name one with --config", run.save().string());
  }
  fail_for_no_weights(run);
}

Contents read_contents(const RunFolder& run, const Config& config) {
  for (const fs::path& folder : run.weight_folders()) {
    if (std::optional<Contents> contents = read_any_format(folder, config)) return std::move(*contents);
  }
  fail_for_no_weights(run);
}

/// Whoever excludes an adapter's tensors has asked for the base model.
void require_no_adapter(const RunFolder& run, const std::set<std::string>& excluded) {
  const std::optional<fs::path> adapter = run.find_adapter();
  if (!adapter || std::ranges::any_of(excluded, is_adapter_tensor)) return;
  fail(
      "{} is a PEFT adapter, so the weights beside it may be the bare base model; give it to convert's --lora, "
      "or move the adapter away",
      adapter->string());
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& folder, const OpenOptions& options) {
  const RunFolder run(folder);
  Config config = read_config(run, options);
  Contents contents = read_contents(run, config);
  allow_open_files(contents.ranks, run.save());

  const HubNames names(config);
  Selection selection(options);
  TiedHead head(config);
  std::optional<LoraAdapter> adapter;
  if (options.lora) adapter.emplace(*options.lora, config);
  Catalogue catalogue(contents.ranks + (adapter ? 1 : 0));
  const auto add = [&](int rank, StoredBuffer stored) {
    if (adapter) adapter->meet(stored.buffer);
    catalogue.add(rank, std::move(stored));
  };
  for (int rank = 0; rank < contents.ranks; ++rank) {
    for (StoredBuffer& stored : contents.read(rank)) {
      if (names.apply(stored) && selection.apply(stored) && !head.hold(rank, stored)) add(rank, std::move(stored));
    }
  }
  contents.read = nullptr;  // Frees the reader's tables.
  const std::set<std::string>& excluded = selection.excluded();
  selection.require_all_used();
  if (!adapter) require_no_adapter(run, excluded);
  for (auto& [rank, stored] : std::move(head).release(excluded)) add(rank, std::move(stored));
  if (adapter) {
    for (StoredBuffer& stored : adapter->buffers(excluded)) catalogue.add(contents.ranks, std::move(stored));
  }

  auto [layout, places] = within(folder.string(), [&] { return std::move(catalogue).finish(); });
  if (layout.tensors().empty()) fail("{} holds no tensors", folder.string());
  return {std::move(contents.format),
          std::move(config),
          run.find_assets().value_or(run.save()),
          std::move(layout),
          std::move(places),
          {excluded.begin(), excluded.end()},
          adapter ? adapter->factors() : std::set<std::string>()};
}

std::unique_ptr<ReadableSource> Checkpoint::source(int rank) const {
  return std::make_unique<FileSource>(layout, rank, places.at(rank));
}

}  // namespace reshard::files
