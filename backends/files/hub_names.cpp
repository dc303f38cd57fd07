#include "backends/files/hub_names.h"

#include <algorithm>

#include "backends/models/model.h"
#include "interface/fail.h"

namespace reshard::files {
namespace {

constexpr std::string_view kHead = "lm_head.weight";
constexpr std::string_view kEmbedding = "model.embed_tokens.weight";

bool is_derived(const StoredBuffer& stored) {
  const std::string& name = stored.buffer.name;
  return name.ends_with(".inv_freq") || name.ends_with("rotary_emb.cos_cached") ||
         name.ends_with("rotary_emb.sin_cached");
}

bool same_bytes(const StoredBuffer& a, const StoredBuffer& b) {
  constexpr std::int64_t kStep = std::int64_t{1} << 20;
  const std::int64_t bytes = a.buffer.bytes();
  if (a.buffer.dtype != b.buffer.dtype || a.buffer.shape != b.buffer.shape) return false;
  for (std::int64_t at = 0; at < bytes; at += kStep) {
    const std::int64_t count = std::min(kStep, bytes - at);
    if (a.place.file->read(a.place.offset + at, count) != b.place.file->read(b.place.offset + at, count)) return false;
  }
  return true;
}

void tie_head(std::vector<StoredBuffer>& rank, const Config& config) {
  const auto find = [&](std::string_view name) {
    return std::ranges::find_if(rank, [&](const StoredBuffer& stored) { return stored.buffer.name == name; });
  };
  const auto head = find(kHead);
  if (head == rank.end()) return;
  if (const auto embedding = find(kEmbedding); embedding != rank.end() && !same_bytes(*head, *embedding)) {
    fail("{} sets tie_word_embeddings, but {} differs from {}", config.origin(), kHead, kEmbedding);
  }
  for (Piece& piece : head->buffer.pieces) piece.tensor.name = kEmbedding;
}

}  // namespace

void use_hub_names(Contents& contents, const Config& config) {
  const bool tied = find_family(config) != nullptr && config.flag("tie_word_embeddings");
  for (std::vector<StoredBuffer>& rank : contents.ranks) {
    std::erase_if(rank, is_derived);
    if (tied) tie_head(rank, config);
  }
}

}  // namespace reshard::files
