#include "interface/layout_join.h"

#include <map>
#include <unordered_map>

#include "interface/fail.h"
#include "interface/geometry.h"
#include "interface/hasher.h"
#include "interface/layout_builder.h"
#include "interface/line_up.h"

namespace reshard {
namespace {

/// The ranks with one outline.
struct Kind {
  const LayoutTables* outline = nullptr;
  std::vector<int> ranks = {};
};

struct Holder {
  int kind = 0;
  const BufferRow* row = nullptr;
};

/// How the ranks of one kind hold a joined buffer: by which of their cuts, and what its members become.
struct Use {
  int kind = 0;
  int cut = 0;
  std::vector<int> members = {};

  auto operator<=>(const Use&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 for a pointer.
};

std::vector<Kind> kinds_of(std::span<const OwnLayout> ranks) {
  std::vector<Kind> kinds;
  std::unordered_map<std::uint64_t, std::size_t> places;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const LayoutTables& outline = tables_of(ranks[rank].outline);
    const LayoutTables& own = tables_of(ranks[rank].cuts);
    if (own.ranks != 1 || !std::ranges::equal(own.cuts, outline.cuts, {}, &Cut::members, &Cut::members)) {
      fail("the cuts of rank {} do not fit its outline", rank);
    }
    const auto [place, is_new] = places.try_emplace(outline.digest, kinds.size());
    if (is_new) kinds.push_back({&outline});
    kinds[place->second].ranks.push_back(rank);
  }
  return kinds;
}

std::vector<std::vector<Holder>> line_up(std::span<const Kind> kinds) {
  std::vector<std::vector<Holder>> rows;
  LineUp lines;
  for (int kind = 0; kind < std::ssize(kinds); ++kind) {
    lines.start_list();
    for (const BufferRow& row : kinds[kind].outline->buffers) {
      const std::size_t place = lines.place(row.label);
      if (place == rows.size()) rows.emplace_back();
      rows[place].push_back({kind, &row});
    }
  }
  return rows;
}

/// Appends the tensors that any of `holders` has to `members`.
std::vector<Use> uses_of(std::span<const Holder> holders, std::span<const Kind> kinds, std::vector<Tensor>& members) {
  std::vector<Use> uses;
  std::unordered_map<std::string_view, int> numbers;
  for (const auto& [kind, row] : holders) {
    Use& use = uses.emplace_back(Use{kind, row->cut});
    for (const int number : row->tensors) {
      const Tensor& tensor = kinds[kind].outline->tensors[number];
      const auto [member, is_new] = numbers.try_emplace(tensor.name, members.size());
      if (is_new) members.push_back(tensor);
      if (const Shape& shape = members[member->second].shape; shape != tensor.shape) {
        fail("{} has two shapes, {} and {}", tensor.name, to_string(shape), to_string(tensor.shape));
      }
      use.members.push_back(member->second);
    }
  }
  return uses;
}

Cut join_cuts(std::span<const Use> uses, std::span<const Tensor> members, std::span<const Kind> kinds,
              std::span<const OwnLayout> ranks) {
  Cut cut;
  for (const Tensor& member : members) cut.members.push_back(member.shape);
  for (const Use& use : uses) {
    for (const int rank : kinds[use.kind].ranks) {
      Share& share = cut.shares.emplace_back(tables_of(ranks[rank].cuts).cuts[use.cut].shares.front());
      share.ranks = {rank};
      for (Part& part : share.parts) part.member = use.members[part.member];
    }
  }
  return cut;
}

}  // namespace

std::uint64_t outline_digest(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  Hasher hasher;
  for (const Tensor& tensor : tables.tensors) hasher.add(tensor.name, tensor.shape);
  for (const auto& [label, cut, tensors] : tables.buffers) {
    hasher.add(label.name, label.dtype, label.delivery, label.with_previous, cut, tensors);
  }
  return hasher.digest();
}

Layout without_outline(const Layout& layout) {
  LayoutBuilder builder(layout.ranks());
  for (const Cut& cut : tables_of(layout).cuts) builder.add_cut(cut);
  return std::move(builder).build();
}

Layout join_ranks(std::span<const OwnLayout> ranks) {
  LayoutBuilder builder(std::ssize(ranks));
  const std::vector<Kind> kinds = kinds_of(ranks);
  std::map<std::vector<Use>, int> cuts;
  for (const std::vector<Holder>& holders : line_up(kinds)) {
    std::vector<Tensor> members;
    const auto [cut, is_new] = cuts.try_emplace(uses_of(holders, kinds, members));
    if (is_new) cut->second = builder.add_cut(join_cuts(cut->first, members, kinds, ranks));
    builder.add_buffer(holders.front().row->label, cut->second, members);
  }
  return std::move(builder).build();
}

}  // namespace reshard
