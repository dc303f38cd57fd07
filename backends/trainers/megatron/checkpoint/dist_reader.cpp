#include <algorithm>

#include "backends/trainers/megatron/checkpoint/readers.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

using megatron::Key;
using megatron::Parameters;
using megatron::Settings;

Settings read_common_state(const Dcp& dcp) {
  const auto is_common = [&](std::size_t entry) { return !dcp.entries()[entry].is_tensor; };
  if (const std::vector<int> files = dcp.files_with(is_common); !files.empty()) {
    const auto file = std::make_shared<const InputFile>(dcp.path(files.front()));
    const Interval bytes = std::ranges::find_if(dcp.chunks(files.front()), is_common, &Dcp::Chunk::entry)->bytes;
    file->require(bytes.begin, bytes.size());
    return within(file->path().string(),
                  [&] { return megatron_settings_of(Archive(file, bytes).root()[0], file->path()); });
  }
  const std::filesystem::path path = dcp.folder() / "common.pt";
  if (!is_present(path)) return {};
  return read_archive(path, [&](const Archive& archive) { return megatron_settings_of(archive.root(), path); });
}

/// Without a saved vocabulary, only their number can show that rows are tokens and not padding.
void add_embedding_rows(const Dcp& dcp, const std::vector<Key>& keys, Settings& settings) {
  const auto embedding = std::ranges::find_if(keys, &Key::is_embedding);
  if (embedding == keys.end() || settings.find("vocab_size")) return;
  const Shape& shape = dcp.entries()[embedding - keys.begin()].shape;
  if (settings.origin.empty()) settings.origin = dcp.folder().string();
  if (!shape.empty()) settings.values.emplace(megatron::kEmbeddingRows, shape.front());
}

std::vector<StoredBuffer> read_file(const Dcp& dcp, int number, const Parameters& parameters) {
  std::vector<StoredBuffer> buffers;
  const auto file = std::make_shared<const InputFile>(dcp.path(number));
  for (const Dcp::Chunk& chunk : dcp.chunks(number)) {
    const Dcp::Entry& entry = dcp.entries()[chunk.entry];
    if (!entry.is_tensor) continue;
    const StoredTensor stored = dcp.tensor(file, chunk);
    read_or_refuse(buffers, file->path(), entry.key, [&] {
      const megatron::ShardedTensor shard{entry.key, entry.shape, chunk.box, 0, stored.strides};
      return with_copies(parameters, Key::parse(entry.key),
                         stored.as_buffer(entry.key, held_by(parameters, shard).pieces));
    });
  }
  return buffers;
}

StoredBuffer renamed(StoredBuffer stored, std::string_view name) {
  for (Piece& piece : stored.buffer.pieces) piece.tensor.name = name;
  return stored;
}

}  // namespace

std::vector<StoredBuffer> with_copies(const Parameters& parameters, const Key& key, StoredBuffer stored) {
  std::vector<StoredBuffer> buffers;
  for (const std::string& name : parameters.copies_of(key)) buffers.push_back(renamed(stored, name));
  // A tied model has no head, so its `output_layer` comes as pieces of the embedding. They are called the head
  // again, so that they are compared with the embedding rather than taken for a copy of it.
  const auto& aliases = parameters.model().aliases();
  const bool is_tied = key.is_head() && !aliases.empty();
  buffers.push_back(is_tied ? renamed(std::move(stored), aliases.begin()->first) : std::move(stored));
  return buffers;
}

bool is_megatron(const Dcp& dcp) {
  return std::ranges::any_of(dcp.entries(), [](const Dcp::Entry& entry) {
    const auto has = [&](std::string_view part) { return entry.key.find(part) != std::string::npos; };
    return has("decoder.layers.") && (has(".self_attention.linear_") || has(".linear_fc") || has(".mixer.in_proj."));
  });
}

std::optional<Contents> read_megatron_dist(const std::shared_ptr<const Dcp>& dcp, const Config& config) {
  if (std::ranges::any_of(dcp->entries(), [](const Dcp::Entry& entry) { return entry.path.size() > 1; })) {
    fail("{} is in Megatron's fsdp_dtensor or torch_dcp format; reshard reads torch and torch_dist",
         dcp->folder().string());
  }
  const std::vector<int> files = dcp->files_with([&](std::size_t entry) { return dcp->entries()[entry].is_tensor; });
  if (files.empty()) return std::nullopt;

  std::vector<Key> keys;
  for (const Dcp::Entry& entry : dcp->entries()) keys.push_back(Key::parse(entry.key));
  Settings settings = read_common_state(*dcp);
  if (settings.empty()) settings = megatron_settings_near(dcp->folder());
  add_embedding_rows(*dcp, keys, settings);
  const bool hybrid = is_hybrid(keys, settings);
  // Bridge's provider for Qwen3.5 saves the settings of a GPTModel, and builds a HybridModel of twice the layers.
  if (hybrid && settings.find("is_hybrid_model") == 0) settings.values.erase("num_layers");
  const auto parameters =
      std::make_shared<const Parameters>(Model(config, {.mtp_layers = count_mtp_layers(keys)}), hybrid);
  settings.require_fit(parameters->model(), parameters->table(), config);
  return Contents{"megatron-dist", static_cast<int>(files.size()),
                  [dcp, files, parameters](int rank) { return read_file(*dcp, files[rank], *parameters); }};
}

}  // namespace reshard::checkpoints
