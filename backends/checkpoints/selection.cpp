#include "backends/checkpoints/selection.h"

#include <algorithm>

#include <fnmatch.h>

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

Selection::Selection(OpenOptions options)
    : options_(std::move(options)), pattern_used_(options_.exclude.size()), prefix_used_(options_.rename.size()) {}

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
    rename(piece.tensor.name);
    claim(piece.tensor.name, origin, stored.place);
  }
  return dropped == 0 || !buffer.pieces.empty();
}

bool Selection::excludes(const std::string& name) {
  bool matched = false;
  for (std::size_t index = 0; index < options_.exclude.size(); ++index) {
    if (::fnmatch(options_.exclude[index].c_str(), name.c_str(), 0) == 0) matched = pattern_used_[index] = true;
  }
  if (matched) excluded_.insert(name);
  return matched;
}

void Selection::rename(std::string& name) {
  for (std::size_t index = 0; index < options_.rename.size(); ++index) {
    const auto& [from, to] = options_.rename[index];
    if (!name.starts_with(from)) continue;
    name.replace(0, from.size(), to);
    prefix_used_[index] = true;
    return;
  }
}

void Selection::claim(const std::string& name, const Origin& origin, const Place& place) {
  const auto [entry, is_new] = origins_.try_emplace(name, origin);
  const Origin& first = entry->second;
  if (is_new && !is_writable(name)) fail("{}: '{}' cannot be the name of a tensor", place.file->path().string(), name);
  if (first.hub_name != origin.hub_name) {
    fail("renaming gives both {} and {} the name {}", first.hub_name, origin.hub_name, name);
  }
  // Equal boxes would pass for replicas. Only an engine's tied head is meant to hold a second copy.
  const bool tied_copy = origin.hub_name != kHeadName && (first.buffer == kHeadName || origin.buffer == kHeadName);
  if (first.buffer != origin.buffer && !tied_copy) {
    fail("{}: {} is stored twice, as {} and as {}", place.file->path().string(), name, first.buffer, origin.buffer);
  }
}

void Selection::require_all_used() const {
  for (std::size_t index = 0; index < pattern_used_.size(); ++index) {
    if (!pattern_used_[index] && options_.exclude_must_match)
      fail("no tensor matches the pattern '{}' to exclude", options_.exclude[index]);
  }
  for (std::size_t index = 0; index < prefix_used_.size(); ++index) {
    if (!prefix_used_[index]) fail("no tensor is left with the prefix '{}' to rename", options_.rename[index].first);
  }
}

}  // namespace reshard::checkpoints
