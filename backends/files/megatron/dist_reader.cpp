#include "backends/files/megatron/dist_reader.h"

#include <algorithm>

#include "backends/files/megatron/parameters.h"
#include "backends/files/megatron/settings.h"
#include "interface/geometry.h"

namespace reshard::files {
namespace {

using megatron::Key;

MegatronSettings read_common_state(const Dcp& dcp) {
  const auto is_common = [&](std::size_t entry) { return !dcp.entries()[entry].is_tensor; };
  if (const std::vector<int> files = dcp.files_with(is_common); !files.empty()) {
    const auto file = std::make_shared<const InputFile>(dcp.path(files.front()));
    const Interval bytes = std::ranges::find_if(dcp.chunks(files.front()), is_common, &Dcp::Chunk::entry)->bytes;
    file->require(bytes.begin, bytes.size());
    return within(file->path().string(),
                  [&] { return MegatronSettings::of_state(Archive(file, bytes).root()[0], file->path()); });
  }
  const std::filesystem::path path = dcp.folder() / "common.pt";
  if (!is_present(path)) return {};
  return read_archive(path, [&](const Archive& archive) { return MegatronSettings::of_state(archive.root(), path); });
}

/// The logical pieces of the chunk `box`. An entry is a parameter before any cut, behind an axis for layers
/// and one for experts, each unless the key has that number.
std::vector<Piece> pieces_of(const Model& model, const Key& key, const Dcp::Entry& entry, const Box& box,
                             const Strides& strides) {
  Shape stack;
  const bool stacks_layers = key.in_layer && key.layer == Slot::kNone;
  const bool stacks_experts = key.in_expert && key.expert == Slot::kNone;
  if (stacks_layers) stack.push_back(model.dimensions().layers);
  if (stacks_experts) stack.push_back(model.dimensions().experts);
  const auto axes = std::ssize(stack);
  if (key.form == Key::Form::grouped || std::ssize(box) <= axes ||
      !std::equal(stack.begin(), stack.end(), entry.shape.begin())) {
    fail("it has the shape {}, but the config calls for a stack of {} tensors", to_string(entry.shape),
         to_string(stack));
  }

  std::vector<Piece> pieces;
  const Interval layers = stacks_layers ? box[0] : Interval{key.layer, std::int64_t{key.layer} + 1};
  const Interval experts = stacks_experts ? box[axes - 1] : Interval{key.expert, std::int64_t{key.expert} + 1};
  for (std::int64_t layer = layers.begin; layer < layers.end; ++layer) {
    for (std::int64_t expert = experts.begin; expert < experts.end; ++expert) {
      const megatron::Parameter parameter = parameter_for(model, key, layer, expert, entry.shape[axes]);
      Shape wanted = parameter.shape();
      if (key.form != Key::Form::plain) wanted[0] /= 2;
      Box inner(box.begin() + axes, box.end());
      if (key.form == Key::Form::up_half) inner[0] = {inner[0].begin + wanted[0], inner[0].end + wanted[0]};
      wanted.insert(wanted.begin(), stack.begin(), stack.end());
      if (entry.shape != wanted) {
        fail("it has the shape {}, but the config calls for {}", to_string(entry.shape), to_string(wanted));
      }
      const std::int64_t offset =
          (layer - layers.begin) * strides[0] + (stacks_experts ? (expert - experts.begin) * strides[axes - 1] : 0);
      for (Piece& piece : parameter.pieces(inner, offset, {strides.begin() + axes, strides.end()})) {
        pieces.push_back(std::move(piece));
      }
    }
  }
  return pieces;
}

std::vector<StoredBuffer> read_file(const Dcp& dcp, int number, const Model& model) {
  std::vector<StoredBuffer> buffers;
  const auto file = std::make_shared<const InputFile>(dcp.path(number));
  for (const Dcp::Chunk& chunk : dcp.chunks(number)) {
    const Dcp::Entry& entry = dcp.entries()[chunk.entry];
    if (!entry.is_tensor) continue;
    const StoredTensor stored = dcp.tensor(file, chunk);
    read_or_refuse(buffers, file->path(), entry.key, [&] {
      const Key key = Key::parse(entry.key);
      return with_copies(model, key,
                         stored.as_buffer(entry.key, pieces_of(model, key, entry, chunk.box, stored.strides)));
    });
  }
  return buffers;
}

}  // namespace

bool is_megatron(const Dcp& dcp) {
  return std::ranges::any_of(dcp.entries(), [](const Dcp::Entry& entry) {
    const auto has = [&](std::string_view part) { return entry.key.find(part) != std::string::npos; };
    return has("decoder.layers.") && (has(".self_attention.linear_") || has(".linear_fc"));
  });
}

std::optional<Contents> read_megatron_dist(const std::shared_ptr<const Dcp>& dcp, const Config& config) {
  if (std::ranges::any_of(dcp->entries(), [](const Dcp::Entry& entry) { return entry.path.size() > 1; })) {
    fail("{} is in Megatron's fsdp_dtensor or torch_dcp format; reshard reads torch and torch_dist",
         dcp->folder().string());
  }
  const std::vector<int> files = dcp->files_with([&](std::size_t entry) { return dcp->entries()[entry].is_tensor; });
  if (files.empty()) return std::nullopt;

  std::int64_t mtp_layers = 0;
  for (const Dcp::Entry& entry : dcp->entries()) {
    mtp_layers = std::max(mtp_layers, std::int64_t{Key::parse(entry.key).mtp_layer} + 1);
  }
  const auto model = std::make_shared<const Model>(config, mtp_layers);
  const MegatronSettings saved = read_common_state(*dcp);
  (saved.empty() ? MegatronSettings::near(dcp->folder()) : saved).require_fit(*model, config);
  return Contents{"megatron-dist", static_cast<int>(files.size()),
                  [dcp, files, model](int rank) { return read_file(*dcp, files[rank], *model); }};
}

}  // namespace reshard::files
