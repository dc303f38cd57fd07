#include "backends/checkpoints/common/tied_head.h"

#include <algorithm>
#include <array>

#include "backends/models/hub/traits.h"
#include "backends/models/model.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
// What transformers' architectures call their table of tokens.
constexpr std::array kEmbeddings{"embed_tokens.weight",   "wte.weight",      "word_embeddings.weight",
                                 "tok_embeddings.weight", "embed_in.weight", "embeddings.weight",
                                 "shared.weight"};
constexpr std::int64_t kStepBytes = std::int64_t{1} << 20;

bool ends_with_steps(std::string_view name, std::string_view end) {
  return name.ends_with(end) && (name.size() == end.size() || name[name.size() - end.size() - 1] == '.');
}

const Piece& piece_of(const StoredBuffer& stored) { return stored.buffer.pieces.front(); }

/// Rows of a matrix in a file.
struct Rows {
  const InputFile* file;
  std::int64_t offset;  ///< Like the strides, in bytes.
  Strides strides;

  static Rows of(const StoredBuffer& stored, const Box& box) {
    const Piece& piece = piece_of(stored);
    const Strides strides = piece.strides.empty() ? row_major(shape_of(piece.box)) : piece.strides;
    const std::int64_t size = size_of(stored.buffer.dtype);
    return {stored.place.file.get(),
            stored.place.offset + (piece.offset + offset_within(piece.box, strides, box)) * size,
            {strides[0] * size, strides[1] * size}};
  }

  /// The first `width` bytes of each of `rows`, and whatever lies between them.
  std::string_view read(Interval rows, std::int64_t width, std::string& into) const {
    into.resize((rows.size() - 1) * strides[0] + width);
    file->read(offset + rows.begin * strides[0], std::as_writable_bytes(std::span(into)));
    return into;
  }

  bool operator==(const Rows&) const = default;
};

/// The first row of `box` in which two pieces of the same type differ.
std::optional<std::int64_t> first_difference(const StoredBuffer& one, const StoredBuffer& other, const Box& box) {
  const Rows a = Rows::of(one, box);
  const Rows b = Rows::of(other, box);
  if (a == b) return std::nullopt;
  const std::int64_t size = size_of(one.buffer.dtype);
  if (a.strides[1] != size || b.strides[1] != size) {
    fail("{} and {} are stored apart and transposed, so reshard cannot compare them", one.buffer.name,
         other.buffer.name);
  }
  const std::int64_t width = box[1].size() * size;
  const std::int64_t step = std::max<std::int64_t>(kStepBytes / std::max({a.strides[0], b.strides[0], width}), 1);
  std::array<std::string, 2> scratch;
  for (std::int64_t top = 0; top < box[0].size(); top += step) {
    const Interval rows{top, std::min(top + step, box[0].size())};
    const std::string_view from_a = a.read(rows, width, scratch[0]);
    const std::string_view from_b = b.read(rows, width, scratch[1]);
    for (std::int64_t row = 0; row < rows.size(); ++row) {
      if (from_a.substr(row * a.strides[0], width) != from_b.substr(row * b.strides[0], width)) {
        return box[0].begin + top + row;
      }
    }
  }
  return std::nullopt;
}

/// One of each set of replicas. A vector becomes a matrix of one column.
TiedHead::Held distinct(TiedHead::Held held) {
  std::set<Box> seen;
  std::erase_if(held, [&](const auto& entry) { return !seen.insert(piece_of(entry.second).box).second; });
  for (auto& [rank, stored] : held) {
    Piece& piece = stored.buffer.pieces.front();
    if (piece.box.size() == 2) continue;
    piece.tensor.shape.push_back(1);
    piece.box.push_back({0, 1});
    if (!piece.strides.empty()) piece.strides.push_back(1);
  }
  return held;
}

/// How the head differs from the embedding, in words; empty if it does not.
std::string difference(const TiedHead::Held& head, const TiedHead::Held& embedding) {
  for (const auto& [our_rank, ours] : head) {
    for (const auto& [their_rank, theirs] : embedding) {
      const Shape& shape = piece_of(ours).tensor.shape;
      if (shape != piece_of(theirs).tensor.shape || ours.buffer.dtype != theirs.buffer.dtype) {
        return fmt::format("one is {} of {} and the other {} of {}", to_string(shape), to_string(ours.buffer.dtype),
                           to_string(piece_of(theirs).tensor.shape), to_string(theirs.buffer.dtype));
      }
      const std::optional<Box> shared = intersect(piece_of(ours).box, piece_of(theirs).box);
      if (const auto row = shared ? first_difference(ours, theirs, *shared) : std::nullopt) {
        return fmt::format("see row {} in {}", *row, ours.place.file->path().string());
      }
    }
  }
  return "";
}

bool is_embedding(const std::string& name) {
  return std::ranges::any_of(kEmbeddings, [&](const char* end) { return ends_with_steps(name, end); });
}

}  // namespace

bool may_be_tied(const std::string& name) { return name == kHeadName || is_embedding(name); }

TiedHead::TiedHead(const Config& config)
    : config_name_(config.origin()),
      known_family_(find_family(config) != nullptr),
      tied_(ties_head(config)),
      perhaps_tied_(known_family_ ? tied_ : config.flag("tie_word_embeddings", true)),
      copies_(tied_copies(config)) {
  std::erase_if(copies_,
                [](const auto& pair) { return ends_with_steps(pair.first, kHeadName) && is_embedding(pair.second); });
  for (const auto& [copy, original] : copies_) of_copies_.insert({{copy, {}}, {original, {}}});
}

bool TiedHead::hold(int rank, const StoredBuffer& stored) {
  if (!perhaps_tied_ || stored.buffer.pieces.size() != 1) return false;
  const std::string& name = piece_of(stored).tensor.name;
  const std::size_t axes = piece_of(stored).box.size();
  if (const auto listed = of_copies_.find(name); listed != of_copies_.end() && (axes == 1 || axes == 2)) {
    listed->second.emplace_back(rank, stored);
    if (copies_.contains(name)) return true;
  }
  if (axes != 2) return false;
  if (is_embedding(name)) embeddings_[name].emplace_back(rank, stored);
  if (!ends_with_steps(name, kHeadName) || (!head_.empty() && name != piece_of(head_.front().second).tensor.name)) {
    return false;
  }
  head_.emplace_back(rank, stored);
  return true;
}

TiedHead::Held TiedHead::release(const std::set<std::string>& excluded) && {
  Held needed = release_head(excluded);
  for (const auto& [name, original] : copies_) {
    const Held& copy = of_copies_.at(name);
    const Held& repeated = of_copies_.at(original);
    // transformers loads both if they differ.
    if (repeated.empty() || !difference(distinct(copy), distinct(repeated)).empty()) {
      needed.insert(needed.end(), copy.begin(), copy.end());
    }
  }
  return needed;
}

TiedHead::Held TiedHead::release_head(const std::set<std::string>& excluded) {
  if (head_.empty()) return {};
  if (embeddings_.empty()) {
    if (!known_family_ || excluded.contains(std::string(kEmbeddingName))) return std::move(head_);
    for (auto& [rank, stored] : head_) stored.buffer.pieces.front().tensor.name = kEmbeddingName;
    return std::move(head_);
  }

  // Other embeddings, such as an MTP layer's copy or a vision tower's, lie deeper or have another shape.
  const Tensor& head = piece_of(head_.front().second).tensor;
  const auto& [name, embedding] = *std::ranges::min_element(embeddings_, {}, [&](const auto& entry) {
    return std::pair(piece_of(entry.second.front().second).tensor.shape != head.shape, entry.first.size());
  });
  const std::string how = difference(distinct(head_), distinct(embedding));
  if (how.empty()) return {};
  if (!tied_) return std::move(head_);
  fail("{} sets tie_word_embeddings, but {} differs from {}: {}", config_name_, head.name, name, how);
}

}  // namespace reshard::checkpoints
