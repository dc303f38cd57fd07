#include "backends/checkpoints/selection.h"

#include <algorithm>

#include "backends/checkpoints/common/tied_head.h"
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
    claim(piece.tensor.name, origin, stored.place);
  }
  return dropped == 0 || !buffer.pieces.empty();
}

bool Selection::excludes(const std::string& name) {
  const bool matched = names_.excludes(name);
  if (matched) excluded_.insert(name);
  return matched;
}

void Selection::claim(const std::string& name, const Origin& origin, const Place& place) {
  const auto [entry, is_new] = origins_.try_emplace(name, origin);
  const Origin& first = entry->second;
  if (is_new && !is_writable(name)) fail("{}: '{}' cannot be the name of a tensor", place.file->path().string(), name);
  // Equal boxes would pass for replicas. Only an engine's tied head is meant to hold a second copy.
  const bool tied_copy = origin.hub_name != kHeadName && (first.buffer == kHeadName || origin.buffer == kHeadName);
  if (first.buffer != origin.buffer && !tied_copy) {
    fail("{}: {} is stored twice, as {} and as {}", place.file->path().string(), name, first.buffer, origin.buffer);
  }
}

void Selection::require_all_used() const {
  if (exclude_must_match_) names_.require_patterns_used();
  names_.require_prefixes_used();
}

}  // namespace reshard::checkpoints
