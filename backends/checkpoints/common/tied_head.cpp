#include "backends/checkpoints/common/tied_head.h"

#include <algorithm>
#include <array>

#include "backends/models/hub/traits.h"
#include "backends/models/model.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/text.h"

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

/// Whether it can be read as rows of a matrix.
bool has_rows(const Piece& piece) {
  if (piece.box.size() <= 2) return !piece.box.empty();
  const Shape shape = shape_of(piece.box);
  const bool is_dense = piece.strides.empty() || piece.strides == row_major(shape);
  return element_count(shape) == 0 ||
         (is_dense && std::equal(shape.begin() + 1, shape.end(), piece.tensor.shape.begin() + 1));
}

/// One of each set of replicas, as a matrix.
TiedHead::Held distinct(TiedHead::Held held) {
  std::set<Box> seen;
  std::erase_if(held, [&](const auto& entry) { return !seen.insert(piece_of(entry.second).box).second; });
  for (auto& [rank, stored] : held) {
    Piece& piece = stored.buffer.pieces.front();
    if (piece.box.size() == 2) continue;
    const std::int64_t width = element_count(Shape(piece.tensor.shape.begin() + 1, piece.tensor.shape.end()));
    piece.strides = {piece.box.size() == 1 && !piece.strides.empty() ? piece.strides[0] : width, 1};
    piece.tensor.shape = {piece.tensor.shape[0], width};
    piece.box = {element_count(piece.box) == 0 ? Interval() : piece.box[0], {0, width}};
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

std::optional<hub::NamePattern::Match> whole_match(const hub::NamePattern& pattern, std::string_view whole_name) {
  const auto match = pattern.find(whole_name);
  return match && match->end == whole_name.size() ? match : std::nullopt;
}

}  // namespace

bool may_be_tied(const std::string& name) { return name == kHeadName || is_embedding(name); }

TiedHead::TiedHead(const Config& config)
    : config_name_(config.origin()),
      known_family_(find_family(config) != nullptr),
      tied_(ties_head(config)),
      perhaps_tied_(known_family_ ? tied_ : config.flag("tie_word_embeddings", true)) {
  for (const auto& [copy, original] : tied_copies(config)) {
    if (ends_with_steps(copy, kHeadName) && is_embedding(original)) continue;
    ties_.push_back({hub::NamePattern("^" + copy), hub::NamePattern("^" + original)});
  }
}

bool TiedHead::hold(int rank, const StoredBuffer& stored) {
  if (!perhaps_tied_ || stored.buffer.pieces.size() != 1 || !has_rows(piece_of(stored))) return false;
  const std::string& name = piece_of(stored).tensor.name;
  const bool is_matrix = piece_of(stored).box.size() == 2;
  if (is_matrix && is_embedding(name)) embeddings_[name].emplace_back(rank, stored);
  if (is_named(&Tie::copy, name) || is_named(&Tie::original, name)) of_ties_[name].emplace_back(rank, stored);
  if (is_named(&Tie::copy, name)) return true;
  if (!is_matrix || !ends_with_steps(name, kHeadName) ||
      (!head_.empty() && name != piece_of(head_.front().second).tensor.name)) {
    return false;
  }
  head_.emplace_back(rank, stored);
  return true;
}

TiedHead::Held TiedHead::release(const std::set<std::string>& excluded) && {
  Held needed = release_head(excluded);
  for (const Tie& tie : ties_) {
    std::map<int, Copies> layers;
    for (const auto& [name, held] : of_ties_) {
      if (const auto match = whole_match(tie.copy, name)) {
        layers[match->wildcards.empty() ? 0 : parse_number<int>(match->wildcards[0]).value_or(0)].emplace(name, *match);
      }
    }
    for (const auto& [layer, copies] : layers) {
      // transformers loads both if they differ. Layers go whole, since untrained norms are equal without being tied.
      const auto is_repeated = [&, &its = copies](const auto& other) {
        return repeats(its, tie.original, other.first);
      };
      if (std::any_of(layers.begin(), layers.upper_bound(layer), is_repeated)) continue;
      for (const auto& [name, match] : copies) std::ranges::copy(of_ties_.at(name), std::back_inserter(needed));
    }
  }
  return needed;
}

bool TiedHead::is_named(hub::NamePattern Tie::*side, const std::string& name) const {
  return std::ranges::any_of(ties_, [&](const Tie& tie) { return whole_match(tie.*side, name).has_value(); });
}

bool TiedHead::repeats(const Copies& copies, const hub::NamePattern& original, int layer) const {
  for (auto [name, match] : copies) {
    if (!match.wildcards.empty()) match.wildcards[0] = std::to_string(layer);
    const auto other = of_ties_.find(original.replace(name, match));
    if (other == of_ties_.end() || other->first == name) return false;
    if (!difference(distinct(of_ties_.at(name)), distinct(other->second)).empty()) return false;
  }
  return true;
}

TiedHead::Held TiedHead::release_head(const std::set<std::string>& excluded) {
  if (head_.empty()) return {};
  if (embeddings_.empty()) {
    if (!known_family_ || excluded.contains(std::string(kEmbeddingName))) return std::move(head_);
    for (auto& [rank, stored] : head_) stored.buffer.pieces.front().tensor.name = kEmbeddingName;
    return std::move(head_);
  }

  // Other embeddings, such as an MTP layer's copy or a vision tower's, lie elsewhere, deeper or have another shape.
  const Tensor& head = piece_of(head_.front().second).tensor;
  const std::string parent = head.name.substr(0, head.name.size() - kHeadName.size());
  const auto& [name, embedding] = *std::ranges::min_element(embeddings_, {}, [&](const auto& entry) {
    return std::tuple(piece_of(entry.second.front().second).tensor.shape != head.shape,
                      !entry.first.starts_with(parent), entry.first.size());
  });
  const std::string how = difference(distinct(head_), distinct(embedding));
  if (how.empty()) return {};
  // The config of a decoder that was taken out of a larger model may tell only of that model's ties.
  if (!tied_ || is_named(&Tie::copy, name)) return std::move(head_);
  fail("{} sets tie_word_embeddings, but {} differs from {}: {}", config_name_, head.name, name, how);
}

}  // namespace reshard::checkpoints
