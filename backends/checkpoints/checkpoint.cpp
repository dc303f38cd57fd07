#include "backends/checkpoints/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include <fmt/format.h>

#include "backends/checkpoints/common/tied_head.h"
#include "backends/checkpoints/formats.h"
#include "backends/checkpoints/hub_reader.h"
#include "backends/checkpoints/other_weights.h"
#include "backends/checkpoints/peft/lora_adapter.h"
#include "backends/checkpoints/run_folder.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/checkpoints/selection.h"
#include "backends/checkpoints/stored_names.h"
#include "backends/models/architecture.h"
#include "interface/layout/builder.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

/// Each once.
std::vector<const InputFile*> files_of(std::span<const std::vector<Place>> ranks) {
  std::vector<const InputFile*> files;
  std::unordered_set<const InputFile*> seen;
  for (const std::vector<Place>& places : ranks) {
    for (const Place& place : places) {
      if (seen.insert(place.file.get()).second) files.push_back(place.file.get());
    }
  }
  return files;
}

class FileSource final : public ReadableSource {
 public:
  FileSource(Layout layout, int rank, std::vector<Place> places)
      : layout_(std::move(layout)), rank_(rank), places_(std::move(places)), files_(files_of({&places_, 1})) {}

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

/// Collects the buffers that the readers find, in whatever order each rank has them.
class Collector {
 public:
  explicit Collector(int ranks) : builder_(ranks), places_(ranks) {}

  void add(int rank, StoredBuffer stored) {
    const Buffer& buffer = stored.buffer;
    const InputFile& file = *stored.place.file;
    file.require(stored.place.offset, buffer.bytes());
    const std::size_t row = row_for(rank, label_of(buffer));
    within(file.path().native(), [&] {
      builder_.hold(rows_[row], {&rank, 1}, buffer);
      for (const Piece& piece : buffer.pieces) check_type(piece.tensor.name, buffer.dtype);
    });
    places_.at(rank).emplace_back(row, std::move(stored.place));
  }

  /// The layout, and the places of each rank's buffers in the layout's order.
  std::pair<Layout, std::vector<std::vector<Place>>> finish() && {
    for (LayoutBuilder::Row& row : rows_) builder_.add_buffer(std::move(row));
    std::vector<std::vector<Place>> places;
    for (auto& of_rank : places_) {
      auto held = std::move(of_rank);
      std::ranges::sort(held, {}, &std::pair<std::size_t, Place>::first);
      places.emplace_back().reserve(held.size());
      for (auto& [row, place] : held) places.back().push_back(std::move(place));
    }
    return {std::move(builder_).build(), std::move(places)};
  }

 private:
  /// A rank that has several buffers with one label uses a row for each.
  struct LabelRows {
    std::vector<std::size_t> rows;
    int rank = -1;
    std::size_t used = 0;  ///< By that rank.
  };

  std::size_t row_for(int rank, const BufferLabel& label) {
    LabelRows& alike = rows_by_label_[label];
    if (std::exchange(alike.rank, rank) != rank) alike.used = 0;
    if (alike.used == alike.rows.size()) {
      alike.rows.push_back(rows_.size());
      rows_.push_back({label});
    }
    return alike.rows[alike.used++];
  }

  void check_type(const std::string& tensor, DType dtype) {
    const DType first = types_.try_emplace(tensor, dtype).first->second;
    if (first != dtype) fail("{} is {}, but {} in an earlier file", tensor, to_string(dtype), to_string(first));
    if (types_.size() > kMaxTensors) fail("it brings the checkpoint past the limit of {} tensors", kMaxTensors);
  }

  LayoutBuilder builder_;
  std::vector<LayoutBuilder::Row> rows_;
  std::map<BufferLabel, LabelRows> rows_by_label_;
  std::unordered_map<std::string, DType> types_;
  std::vector<std::vector<std::pair<std::size_t, Place>>> places_;  ///< For each rank, with their rows.
};

[[noreturn]] void fail_for_no_weights(const RunFolder& run) {
  if (const std::optional<fs::path> adapter = run.find_adapter()) {
    fail("{} is a PEFT adapter with no model; convert its base, and give this to --lora", adapter->string());
  }
  std::vector<std::string> saves = list_folder(run.save());
  std::erase_if(saves, [&](const std::string& name) { return !is_present(run.save() / name / "config.json"); });
  fail(
      "{} holds no weights: no model.safetensors or pytorch_model.bin (or an index of them), "
      "model_world_size_*_rank_*.pt, mp_rank_* or distributed checkpoint{}{}",
      run.save().string(), saves.empty() ? "" : "; name one of its folders: ", fmt::join(saves, ", "));
}

[[noreturn]] void fail_for_no_config(const RunFolder& run) {
  // A folder that is no checkpoint at all should be told that, rather than asked for a config.
  for (const fs::path& folder : run.weight_folders()) {
    if (std::ranges::none_of(list_folder(folder), is_checkpoint_file)) continue;
    fail("{} has no config.json; name one with --config", run.save().string());
  }
  fail_for_no_weights(run);
}

/// Of the files that describe the weights, and may be closed before those are all open.
std::vector<FileStamp> stamp_descriptions(const RunFolder& run, const fs::path& config) {
  std::error_code ignored;
  std::vector stamps{FileStamp(fs::is_directory(config, ignored) ? config / "config.json" : config)};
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
  const std::optional<fs::path> config_path = options.config ? options.config : run.find_assets();
  if (!config_path) fail_for_no_config(run);
  const std::vector<FileStamp> stamps = stamp_descriptions(run, *config_path);
  const Config config = Config::read(*config_path);
  std::optional<std::pair<fs::path, Contents>> found = run.read(config);
  if (!found) fail_for_no_weights(run);
  Contents& contents = found->second;
  allow_open_files(contents.ranks, run.save());

  std::vector<StoredBuffer> buffers = contents.ranks > 0 ? contents.read(0) : std::vector<StoredBuffer>();
  const StoredNames names(config, contents, buffers, options);
  Selection selection(options);
  TiedHead head(config);
  std::optional<LoraAdapter> adapter;
  if (options.lora) adapter.emplace(*options.lora, config);
  Collector collector(contents.ranks + (adapter ? 1 : 0));
  const auto add = [&](int rank, StoredBuffer stored) {
    if (adapter) adapter->visit(stored.buffer);
    collector.add(rank, std::move(stored));
  };
  for (int rank = 0; rank < contents.ranks; ++rank) {
    for (StoredBuffer& stored : rank == 0 ? std::exchange(buffers, {}) : contents.read(rank)) {
      if (names.apply(stored) && selection.apply(stored) && !head.hold(rank, stored)) add(rank, std::move(stored));
    }
  }
  contents.read = nullptr;  // Frees the reader's tables.
  const std::set<std::string>& excluded = selection.excluded();
  selection.require_all_used();
  const bool had_tied_head = head.holds_head();
  for (auto& [rank, stored] : std::move(head).release(excluded)) add(rank, std::move(stored));
  if (adapter) {
    for (StoredBuffer& stored : adapter->buffers(excluded)) collector.add(contents.ranks, std::move(stored));
  }

  auto [layout, places] = within(folder.string(), [&] { return std::move(collector).finish(); });
  if (layout.tensors().empty()) fail("{} holds no tensors", folder.string());
  for (const FileStamp& stamp : stamps) stamp.require_unchanged();
  Checkpoint checkpoint{std::move(found->first),
                        std::move(contents.format),
                        with_true_architecture(config, layout.tensors(), had_tied_head),
                        run.find_assets().value_or(run.save()),
                        std::move(layout),
                        std::move(places),
                        excluded,
                        adapter ? adapter->factors() : std::set<std::string>()};
  if (!run.names_a_file()) require_sure_choice(run, checkpoint, options);
  return checkpoint;
}

std::unique_ptr<ReadableSource> Checkpoint::source(int rank) const {
  return std::make_unique<FileSource>(layout, rank, places.at(rank));
}

std::vector<const InputFile*> Checkpoint::files() const { return files_of(places); }

void Checkpoint::confirm() const {
  for (const InputFile* file : files()) file->confirm();
}

}  // namespace reshard::checkpoints
