#include "backends/checkpoints/selection.h"

#include <algorithm>

#include "backends/checkpoints/common/tied_head.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

/// Names are written out again, as keys of JSON.
bool is_writable(const std::string& name) {
  if (name.empty() || name == "__metadata__" || name.find('\0') != std::string::npos) return false;
  const Json text(name);
  return text.dump(-1, ' ', false, Json::error_handler_t::replace) ==
         text.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace

Selection::Selection(const OpenOptions& options)
    : names_(options.exclude, options.rename), exclude_must_match_(options.exclude_must_match) {}

bool Selection::apply(StoredBuffer& stored) {
  Buffer& buffer = stored.buffer;
  if (!stored.refusal.empty()) {
    if (!excludes(buffer.name)) fail("{}", stored.refusal);
    return false;
  }
  const std::size_t dropped =
      std::erase_if(buffer.pieces, [&](const Piece& piece) { return excludes(piece.tensor.name); });
  for (Piece& piece : buffer.pieces) {
    const Origin origin{buffer.name, piece.tensor.name};
    piece.tensor.name = names_.renamed(origin.hub_name);
    claim(piece, origin, stored.place);
  }
  return dropped == 0 || !buffer.pieces.empty();
}

bool Selection::excludes(const std::string& name) {
  const bool matched = names_.excludes(name);
  if (matched) excluded_.insert(name);
  return matched;
}

void Selection::claim(const Piece& piece, const Origin& origin, const Place& place) {
  const std::string& name = piece.tensor.name;
  const auto [entry, is_new] = claims_.try_emplace(name);
  if (is_new) entry->second = {origin, piece.box, {}};
  auto& [first, first_box, buffers] = entry->second;
  if (is_new && !is_writable(name)) fail("{}: '{}' cannot be the name of a tensor", place.file->path().string(), name);
  // Equal boxes would pass for replicas. Only an engine's tied head is meant to hold a second copy.
  const bool tied_copy = origin.hub_name != kHeadName && (first.buffer == kHeadName || origin.buffer == kHeadName);
  if (tied_copy || (first.buffer == origin.buffer && buffers.empty())) return;
  if (buffers.empty()) buffers.emplace(to_string(first_box), first.buffer);
  const std::string& earlier = buffers.try_emplace(to_string(piece.box), origin.buffer).first->second;
  if (earlier != origin.buffer) {
    fail("{}: {} is stored twice, as {} and as {}", place.file->path().string(), name, earlier, origin.buffer);
  }
}

void Selection::require_all_used() const {
  if (exclude_must_match_) names_.require_patterns_used();
  names_.require_prefixes_used();
}

}  // namespace reshard::checkpoints
