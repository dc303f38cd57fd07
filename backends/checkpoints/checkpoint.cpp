#include "backends/checkpoints/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "backends/checkpoints/common/layout_collector.h"
#include "backends/checkpoints/common/tied_head.h"
#include "backends/checkpoints/formats.h"
#include "backends/checkpoints/hub_names.h"
#include "backends/checkpoints/hub_reader.h"
#include "backends/checkpoints/other_weights.h"
#include "backends/checkpoints/peft/lora_adapter.h"
#include "backends/checkpoints/run_folder.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/checkpoints/selection.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

/// Each once.
std::vector<const InputFile*> files_of(const std::vector<Place>& places) {
  std::vector<const InputFile*> files;
  std::unordered_set<const InputFile*> seen;
  for (const Place& place : places) {
    if (seen.insert(place.file.get()).second) files.push_back(place.file.get());
  }
  return files;
}

class FileSource final : public ReadableSource {
 public:
  FileSource(Layout layout, int rank, std::vector<Place> places)
      : layout_(std::move(layout)), rank_(rank), places_(std::move(places)), files_(files_of(places_)) {}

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

  void confirm() override {
    for (const InputFile* file : files_) file->confirm();
  }

 private:
  Layout layout_;
  int rank_;
  std::vector<Place> places_;
  std::vector<const InputFile*> files_;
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

/// Of the files that describe the weights, and may be closed before those are all open.
std::vector<FileStamp> stamp_descriptions(const RunFolder& run, const OpenOptions& options) {
  std::vector<FileStamp> stamps;
  if (const std::optional<fs::path> path = options.config ? options.config : run.find_assets()) {
    std::error_code ignored;
    stamps.emplace_back(fs::is_directory(*path, ignored) ? *path / "config.json" : *path);
  }
  for (const fs::path& folder : run.weight_folders()) {
    for (const std::string& name : list_folder(folder)) {
      const bool is_description = name.ends_with(".json") || name.ends_with(".metadata");
      if ((is_description && is_checkpoint_file(name)) || name == "common.pt") stamps.emplace_back(folder / name);
    }
  }
  return stamps;
}

/// Throws InputError if the folder may hold weights that were trained further than `chosen`.
void require_sure_choice(const RunFolder& run, const Checkpoint& chosen, OpenOptions options) {
  SearchScope scope = run.search_scope(!is_hub_format(chosen.format) && chosen.format != kEngineShardsFormat);
  // Whoever excludes an adapter's tensors has asked for the base model.
  scope.counts_adapters = !options.lora && std::ranges::none_of(chosen.excluded, is_adapter_tensor);
  if (const std::optional<fs::path> adapter = run.find_adapter()) {
    if (scope.counts_adapters) {
      fail(
          "{} is a PEFT adapter, so the weights beside it may be the bare base model; give it to convert's --lora, "
          "or name a file of those weights",
          adapter->string());
    }
    scope.skipped.push_back(*adapter);
  }
  require_no_other_weights(chosen, scope);

  if (!is_hub_format(chosen.format)) return;
  options.config = chosen.config.origin();
  options.exclude_must_match = false;
  for (const fs::path& other : list_other_hub_files(chosen.folder)) {
    try {
      require_same_weights(chosen, Checkpoint::open(other, options));
    } catch (const InputError& error) {
      fail("{} holds two saves ({}); in place of the folder, name {} or {}", chosen.folder.string(), error.what(),
           choose_hub_file(chosen.folder).string(), other.string());
    }
  }
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& folder, const OpenOptions& options) {
  const RunFolder run(folder);
  const std::vector<FileStamp> stamps = stamp_descriptions(run, options);
  Config config = read_config(run, options);
  std::optional<std::pair<fs::path, Contents>> found = run.read(config);
  if (!found) fail_for_no_weights(run);
  Contents& contents = found->second;
  allow_open_files(contents.ranks, run.save());

  const HubNames names(config);
  Selection selection(options);
  TiedHead head(config);
  std::optional<LoraAdapter> adapter;
  if (options.lora) adapter.emplace(*options.lora, config);
  LayoutCollector collector(contents.ranks + (adapter ? 1 : 0));
  const auto add = [&](int rank, StoredBuffer stored) {
    if (adapter) adapter->visit(stored.buffer);
    collector.add(rank, std::move(stored));
  };
  for (int rank = 0; rank < contents.ranks; ++rank) {
    for (StoredBuffer& stored : contents.read(rank)) {
      if (names.apply(stored) && selection.apply(stored) && !head.hold(rank, stored)) add(rank, std::move(stored));
    }
  }
  contents.read = nullptr;  // Frees the reader's tables.
  const std::set<std::string>& excluded = selection.excluded();
  selection.require_all_used();
  for (auto& [rank, stored] : std::move(head).release(excluded)) add(rank, std::move(stored));
  if (adapter) {
    for (StoredBuffer& stored : adapter->buffers(excluded)) collector.add(contents.ranks, std::move(stored));
  }

  auto [layout, places] = within(folder.string(), [&] { return std::move(collector).finish(); });
  if (layout.tensors().empty()) fail("{} holds no tensors", folder.string());
  for (const FileStamp& stamp : stamps) stamp.require_unchanged();
  Checkpoint checkpoint{std::move(found->first),
                        std::move(contents.format),
                        std::move(config),
                        run.find_assets().value_or(run.save()),
                        std::move(layout),
                        std::move(places),
                        {excluded.begin(), excluded.end()},
                        adapter ? adapter->factors() : std::set<std::string>()};
  if (!run.names_a_file()) require_sure_choice(run, checkpoint, options);
  return checkpoint;
}

std::unique_ptr<ReadableSource> Checkpoint::source(int rank) const {
  return std::make_unique<FileSource>(layout, rank, places.at(rank));
}

void Checkpoint::confirm() const {
  for (const std::vector<Place>& of_rank : places) {
    for (const InputFile* file : files_of(of_rank)) file->confirm();
  }
}

}  // namespace reshard::checkpoints
