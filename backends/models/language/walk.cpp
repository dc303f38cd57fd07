#include "backends/models/language/walk.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "interface/support/fail.h"

namespace reshard::language {
namespace {

constexpr std::size_t kMaxGroupDepth = 32;
constexpr std::int64_t kStepsOfAnEntry = 4;

const std::vector<Entry>& block_named(std::string_view name, const Environment& environment, std::string_view place) {
  for (const Definition* definition : environment.definitions) {
    if (const auto found = definition->blocks.find(name); found != definition->blocks.end()) return *found->second;
  }
  std::set<std::string_view> known;
  for (const Definition* definition : environment.definitions) {
    for (const auto& [other, block] : definition->blocks) known.insert(other);
  }
  fail("{}: there is no block '{}'; the blocks of {} are {}", place, name, environment.definitions.back()->name,
       fmt::join(known, ", "));
}

}  // namespace

void Walk::walk_block(std::string_view name, const Scope& scope) {
  open_ = {name};
  walk(block_named(name, scope.environment(), "the outermost block"), scope);
}

void Walk::walk_inside(const Entry& group, const Scope& scope) {
  take_step(group, scope);
  if (!group.use.empty() && std::ranges::count(open_, group.use) > 0) {
    fail("{}: the block '{}' uses itself; to add to a block, copy its entries", group.place, group.use);
  }
  if (open_.size() > kMaxGroupDepth) {
    fail("{}: groups are nested more than {} deep; join some of them", group.place, kMaxGroupDepth);
  }
  open_.emplace_back(group.use);
  if (group.entries) walk(*group.entries, scope);
  if (!group.use.empty()) walk(block_named(group.use, scope.environment(), group.place), scope);
  open_.pop_back();
}

void Walk::repeat(const Entry& group, const Scope& outside, std::int64_t count) {
  for (std::int64_t round = 0; round < count; ++round) walk_inside(group, *outside.enter(group, round));
}

void Walk::take_step(const Entry& entry, const Scope& scope) {
  within(entry.place, [&] { scope.take_steps(kStepsOfAnEntry); });
}

void Walk::walk(const std::vector<Entry>& entries, const Scope& scope) {
  for (const Entry& entry : entries) {
    take_step(entry, scope);
    if (entry.condition && !scope.flag(entry.condition)) continue;
    if (entry.kind == Entry::Kind::check) {
      if (scope.flag(entry.require)) continue;
      const std::string& origin = scope.environment().origin;
      fail("{}: {}", origin, scope.text(entry.otherwise));
    }
    if (entry.kind != Entry::Kind::group) {
      visit(entry, scope);
    } else if (entry.count) {
      // The count may be in the group's own part of the config.
      const Scope::Pointer counted = entry.config ? scope.with_config(entry.config) : scope.shared_from_this();
      repeat(entry, scope, counted->size(entry.count, 0));
    } else {
      walk_inside(entry, *scope.enter(entry));
    }
  }
}

}  // namespace reshard::language
