#include "backends/files/megatron/parameters.h"

#include "backends/files/tied_head.h"
#include "interface/fail.h"

namespace reshard::files {
namespace {

StoredBuffer renamed(StoredBuffer stored, std::string_view name) {
  for (Piece& piece : stored.buffer.pieces) piece.tensor.name = name;
  return stored;
}

}  // namespace

megatron::Parameter parameter_for(const Model& model, const megatron::Key& key, std::int64_t layer, std::int64_t expert,
                                  std::int64_t rows) {
  if (key.mtp_layer != Slot::kNone) {
    if (key.mtp_layer >= model.dimensions().mtp_layers) {
      fail("a {} model has no multi-token prediction layers on the hub; leave them out with --exclude 'mtp.*'",
           model.family().model_type);
    }
    layer = model.dimensions().layers + key.mtp_layer;
  }
  auto parameter = megatron::Parameter::named(model, key.name, static_cast<int>(layer), static_cast<int>(expert));
  if (!parameter) fail("the {} model that the config describes has no such tensor", model.family().model_type);
  if (const Role role = parameter->slot().role; role == Role::embedding || role == Role::head) parameter->pad_to(rows);
  return std::move(*parameter);
}

std::vector<StoredBuffer> with_copies(const Model& model, const megatron::Key& key, StoredBuffer stored) {
  const Dimensions& dimensions = model.dimensions();
  const bool is_embedding = key.name == "embedding.word_embeddings.weight";
  const bool is_head = key.name == "output_layer.weight";
  std::vector<StoredBuffer> buffers;
  // MTP layers share these two in Megatron. On the hub each has its own copies, which engines load.
  for (std::int64_t layer = dimensions.layers; layer < dimensions.layers + dimensions.mtp_layers; ++layer) {
    if (is_embedding) buffers.push_back(renamed(stored, fmt::format("model.layers.{}.embed_tokens.weight", layer)));
    if (dimensions.tied_head ? is_embedding : is_head) {
      buffers.push_back(renamed(stored, fmt::format("model.layers.{}.shared_head.head.weight", layer)));
    }
  }
  // A tied model has no head, so its `output_layer` comes as pieces of the embedding. They are called the head
  // again, so that they are compared with the embedding rather than taken for a copy of it.
  buffers.push_back(is_head ? renamed(std::move(stored), kHeadName) : std::move(stored));
  return buffers;
}

}  // namespace reshard::files
