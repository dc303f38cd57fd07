#include "backends/trainers/megatron/checkpoint/parameters.h"

#include "backends/checkpoints/common/tied_head.h"

namespace reshard::checkpoints {
namespace {

StoredBuffer renamed(StoredBuffer stored, std::string_view name) {
  for (Piece& piece : stored.buffer.pieces) piece.tensor.name = name;
  return stored;
}

}  // namespace

std::vector<StoredBuffer> with_copies(const Model& model, const megatron::Key& key, StoredBuffer stored) {
  std::vector<StoredBuffer> buffers;
  for (const std::string& name : megatron::copies_of(model, key)) buffers.push_back(renamed(stored, name));
  // A tied model has no head, so its `output_layer` comes as pieces of the embedding. They are called the head
  // again, so that they are compared with the embedding rather than taken for a copy of it.
  buffers.push_back(key.name == "output_layer.weight" ? renamed(std::move(stored), kHeadName) : std::move(stored));
  return buffers;
}

}  // namespace reshard::checkpoints
