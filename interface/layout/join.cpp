#include "interface/layout/join.h"

#include <map>
#include <unordered_map>

#include "interface/layout/builder.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/hasher.h"

namespace reshard {
namespace {

/// The ranks with one buffer list.
struct Kind {
  const LayoutTables* buffer_list = nullptr;
  std::vector<int> ranks = {};
};

struct Holder {
  int kind = 0;
  const BufferRow* row = nullptr;
};

/// How the ranks of one kind hold a joined buffer: by which of their shardings, and what its members become.
struct Use {
  int kind = 0;
  int sharding = 0;
  std::vector<int> members = {};

  auto operator<=>(const Use&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 for a pointer.
};

std::vector<Kind> kinds_of(std::span<const OwnLayout> ranks) {
  std::vector<Kind> kinds;
  std::unordered_map<std::uint64_t, std::size_t> places;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const LayoutTables& buffer_list = tables_of(ranks[rank].buffer_list);
    const LayoutTables& own = tables_of(ranks[rank].shardings);
    if (own.ranks != 1 ||
        !std::ranges::equal(own.shardings, buffer_list.shardings, {}, &Sharding::members, &Sharding::members)) {
      fail("the shardings of rank {} do not fit its buffer list", rank);
    }
    const auto [place, is_new] = places.try_emplace(buffer_list.digest, kinds.size());
    if (is_new) kinds.push_back({&buffer_list});
    kinds[place->second].ranks.push_back(rank);
  }
  return kinds;
}

std::vector<std::vector<Holder>> line_up(std::span<const Kind> kinds) {
  std::vector<std::vector<Holder>> rows;
  RowAligner lines;
  for (int kind = 0; kind < std::ssize(kinds); ++kind) {
    lines.start_list();
    for (const BufferRow& row : kinds[kind].buffer_list->buffers) {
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
    Use& use = uses.emplace_back(Use{kind, row->sharding});
    for (const int number : row->tensors) {
      const Tensor& tensor = kinds[kind].buffer_list->tensors[number];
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

Sharding join_shardings(std::span<const Use> uses, std::span<const Tensor> members, std::span<const Kind> kinds,
                        std::span<const OwnLayout> ranks) {
  Sharding sharding;
  for (const Tensor& member : members) sharding.members.push_back(member.shape);
  for (const Use& use : uses) {
    for (const int rank : kinds[use.kind].ranks) {
      Shard& shard =
          sharding.shards.emplace_back(tables_of(ranks[rank].shardings).shardings[use.sharding].shards.front());
      shard.ranks = {rank};
      for (Slice& slice : shard.slices) slice.member = use.members[slice.member];
    }
  }
  return sharding;
}

}  // namespace

std::uint64_t buffer_list_digest(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  Hasher hasher;
  for (const Tensor& tensor : tables.tensors) hasher.add(tensor.name, tensor.shape);
  for (const auto& [label, sharding, tensors] : tables.buffers) {
    hasher.add(label.name, label.dtype, label.delivery, label.with_previous, sharding, tensors);
  }
  return hasher.digest();
}

Layout with_shardings(const Layout& layout, std::int64_t ranks, const std::function<void(Sharding&)>& change) {
  const LayoutTables& tables = tables_of(layout);
  LayoutBuilder builder(ranks);
  std::vector<int> shardings;
  for (Sharding sharding : tables.shardings) {
    change(sharding);
    shardings.push_back(builder.add_sharding(std::move(sharding)));
  }
  for (const BufferRow& row : tables.buffers) {
    std::vector<Tensor> members;
    for (const int tensor : row.tensors) members.push_back(tables.tensors[tensor]);
    builder.add_buffer(row.label, shardings[row.sharding], members);
  }
  return std::move(builder).build();
}

Layout without_buffer_list(const Layout& layout) {
  LayoutBuilder builder(layout.ranks());
  for (const Sharding& sharding : tables_of(layout).shardings) builder.add_sharding(sharding);
  return std::move(builder).build();
}

Layout join_ranks(std::span<const OwnLayout> ranks) {
  LayoutBuilder builder(std::ssize(ranks));
  const std::vector<Kind> kinds = kinds_of(ranks);
  std::map<std::vector<Use>, int> shardings;
  for (const std::vector<Holder>& holders : line_up(kinds)) {
    std::vector<Tensor> members;
    const auto [sharding, is_new] = shardings.try_emplace(uses_of(holders, kinds, members));
    if (is_new) sharding->second = builder.add_sharding(join_shardings(sharding->first, members, kinds, ranks));
    builder.add_buffer(holders.front().row->label, sharding->second, members);
  }
  return std::move(builder).build();
}

}  // namespace reshard
