#include "interface/layout/builder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <tuple>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/support/fail.h"
#include "interface/support/hasher.h"

namespace reshard {
namespace {

/// Leaves out the ranks.
std::uint64_t digest_of_contents(const Shard& shard) {
  Hasher hasher;
  hasher.add(shard.shape, shard.padding);
  for (const auto& [member, box, offset, strides, interleave, addend] : shard.slices) {
    hasher.add(member, box, offset, strides);
    if (interleave != Interleave() || addend != 0) hasher.add(interleave, std::bit_cast<std::uint32_t>(addend));
  }
  return hasher.digest();
}

std::uint64_t digest_of(const Sharding& sharding) {
  Hasher hasher;
  for (const Shape& member : sharding.members) hasher.add(member);
  for (const Shard& shard : sharding.shards) hasher.add(shard.ranks, digest_of_contents(shard));
  return hasher.digest();
}

void check_within_tensor(const Slice& slice, const std::vector<Shape>& members) {
  if (slice.member < 0 || slice.member >= std::ssize(members)) {
    fail("a piece is of tensor {}, and there are {}", slice.member, members.size());
  }
  if (const Shape shape = split_shape(members[slice.member], slice.interleave); !contains(whole(shape), slice.box)) {
    fail("the piece {} is not within its tensor of shape {}", to_string(slice.box), to_string(shape));
  }
  if (!std::isfinite(slice.addend)) fail("the piece {} has the addend {}", to_string(slice.box), slice.addend);
}

void normalize(Shard& shard, const std::vector<Shape>& members) {
  const std::int64_t elements = element_count(shard.shape);
  for (const Slice& slice : shard.slices) check_within_tensor(slice, members);
  std::erase_if(shard.slices, [](const Slice& slice) { return element_count(slice.box) == 0; });
  for (Slice& slice : shard.slices) {
    if (slice.strides.empty()) slice.strides = row_major(shape_of(slice.box));
    check_within_buffer(slice, elements);
  }
  for (const Interval& range : shard.padding) {
    if (!contains({{0, elements}}, {range})) {
      fail("the padding {}:{} is not within its buffer of {} elements", range.begin, range.end, elements);
    }
  }
  std::erase_if(shard.padding, [](Interval range) { return range.size() == 0; });
}

std::vector<Shard> join_equal(std::vector<Shard> shards) {
  std::vector<Shard> joined;
  std::unordered_map<std::uint64_t, std::size_t> places;
  for (Shard& shard : shards) {
    if (shard.ranks.empty()) continue;
    const auto [place, is_new] = places.try_emplace(digest_of_contents(shard), joined.size());
    Shard* match = is_new ? nullptr : &joined[place->second];
    if (match != nullptr && match->shape == shard.shape && match->slices == shard.slices &&
        match->padding == shard.padding) {
      match->ranks.insert(match->ranks.end(), shard.ranks.begin(), shard.ranks.end());
    } else {
      joined.push_back(std::move(shard));
    }
  }
  for (Shard& shard : joined) std::ranges::sort(shard.ranks);
  return joined;
}

void check_ranks(const Sharding& sharding, int count) {
  std::vector<int> ranks;
  for (const Shard& shard : sharding.shards) ranks.insert(ranks.end(), shard.ranks.begin(), shard.ranks.end());
  if (ranks.empty()) fail("no rank holds it");
  std::ranges::sort(ranks);
  if (ranks.front() < 0 || ranks.back() >= count) {
    fail("there is no rank {} among {}", ranks.front() < 0 ? ranks.front() : ranks.back(), count);
  }
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    fail("rank {} holds it twice", *twice);
  }
}

/// Notes which tensors are interleaved, and which have addends.
void note_special_tensors(LayoutTables& tables) {
  std::vector<std::set<std::tuple<int, Interleave, bool>>> special(tables.shardings.size());
  for (std::size_t sharding = 0; sharding < special.size(); ++sharding) {
    for (const Shard& shard : tables.shardings[sharding].shards) {
      for (const Slice& slice : shard.slices) {
        if (slice.interleave == Interleave() && slice.addend == 0) continue;
        special[sharding].emplace(slice.member, slice.interleave, slice.addend != 0);
      }
    }
  }
  for (const BufferRow& row : tables.buffers) {
    for (const auto& [member, interleave, has_addend] : special[row.sharding]) {
      const int tensor = row.tensors[member];
      const std::string& name = tables.tensors[tensor].name;
      if (interleave != Interleave()) {
        tables.interleaves.resize(tables.tensors.size());
        tables.interleaves[tensor] = common_interleave(name, tables.interleaves[tensor], interleave);
      }
      if (!has_addend) continue;
      if (!is_castable(row.label.dtype)) {
        fail("{} has an addend, so it must be F32, BF16 or F16, not {}", name, to_string(row.label.dtype));
      }
      tables.addends.resize(tables.tensors.size());
      tables.addends[tensor] = true;
    }
  }
}

}  // namespace

LayoutBuilder::LayoutBuilder(std::int64_t ranks) {
  if (ranks < 1 || ranks > kMaxRanks) fail("a layout has 1 to {} ranks, not {}", kMaxRanks, ranks);
  tables_.ranks = static_cast<int>(ranks);
}

int LayoutBuilder::add_sharding(Sharding sharding) {
  for (const Shape& member : sharding.members) static_cast<void>(element_count(member));
  for (Shard& shard : sharding.shards) normalize(shard, sharding.members);
  sharding.shards = join_equal(std::move(sharding.shards));
  check_ranks(sharding, tables_.ranks);

  const std::uint64_t digest = digest_of(sharding);
  for (auto [known, end] = sharding_numbers_.equal_range(digest); known != end; ++known) {
    if (tables_.shardings[known->second] == sharding) return known->second;
  }
  const int number = static_cast<int>(tables_.shardings.size());
  sharding_numbers_.emplace(digest, number);
  tables_.shardings.push_back(std::move(sharding));
  return number;
}

int LayoutBuilder::add_tensor(const Tensor& tensor) {
  const auto [known, is_new] = tensor_numbers_.try_emplace(tensor.name, static_cast<int>(tables_.tensors.size()));
  if (is_new) tables_.tensors.push_back(tensor);
  if (const Shape& shape = tables_.tensors[known->second].shape; shape != tensor.shape) {
    fail("{} has two shapes, {} and {}", tensor.name, to_string(shape), to_string(tensor.shape));
  }
  return known->second;
}

void LayoutBuilder::add_buffer(BufferLabel label, int sharding, std::span<const Tensor> members) {
  if (!std::ranges::equal(members, tables_.shardings.at(sharding).members, {}, &Tensor::shape)) {
    fail("the tensors of {} do not have the shapes that its sharding was made for", label.name);
  }
  BufferRow row{std::move(label), sharding, {}};
  row.tensors.reserve(members.size());
  for (const Tensor& member : members) row.tensors.push_back(add_tensor(member));
  tables_.buffers.push_back(std::move(row));
}

void LayoutBuilder::add_buffer(const Buffer& buffer, const std::vector<int>& ranks) {
  Row row{label_of(buffer)};
  hold(row, ranks, buffer);
  add_buffer(std::move(row));
}

int LayoutBuilder::add_shard(Shard shard) {
  const std::uint64_t digest = digest_of_contents(shard);
  for (auto [known, end] = shard_numbers_.equal_range(digest); known != end; ++known) {
    if (shards_[known->second] == shard) return known->second;
  }
  shards_.push_back(std::move(shard));
  return shard_numbers_.emplace(digest, shards_.size() - 1)->second;
}

void LayoutBuilder::hold(Row& row, std::span<const int> ranks, const Buffer& buffer) {
  Shard shard{{}, buffer.shape, {}, buffer.padding};
  for (const Piece& piece : buffer.pieces) {
    const auto [member, is_new] = row.member_of_tensor.try_emplace(add_tensor(piece.tensor), row.tensors.size());
    if (is_new) row.tensors.push_back(member->first);
    shard.slices.push_back(to_slice(member->second, piece));
  }
  const int number = add_shard(std::move(shard));
  for (const int rank : ranks) row.holders.emplace_back(rank, number);
}

void LayoutBuilder::add_buffer(Row row) {
  Sharding sharding;
  for (const int tensor : row.tensors) sharding.members.push_back(tables_.tensors[tensor].shape);
  std::unordered_map<int, std::size_t> places;
  for (const auto& [rank, shard] : row.holders) {
    const auto [place, is_new] = places.try_emplace(shard, sharding.shards.size());
    if (is_new) sharding.shards.push_back(shards_[shard]);
    sharding.shards[place->second].ranks.push_back(rank);
  }
  const int number = within(row.label.name, [&] { return add_sharding(std::move(sharding)); });
  tables_.buffers.push_back({std::move(row.label), number, std::move(row.tensors)});
}

Layout LayoutBuilder::build() && {
  // Tensors are numbered in the order of the buffers, whatever the order in which ranks were collected.
  std::vector<Tensor> collected = std::exchange(tables_.tensors, {});
  tables_.tensors.reserve(collected.size());
  std::vector<int> numbers(collected.size(), -1);
  for (BufferRow& row : tables_.buffers) {
    for (int& tensor : row.tensors) {
      if (numbers[tensor] < 0) {
        numbers[tensor] = static_cast<int>(tables_.tensors.size());
        tables_.tensors.push_back(std::move(collected[tensor]));
      }
      tensor = numbers[tensor];
    }
  }

  note_special_tensors(tables_);

  Hasher hasher;
  hasher.add(tables_.ranks);
  for (const Tensor& tensor : tables_.tensors) hasher.add(tensor.name, tensor.shape);
  for (const Sharding& sharding : tables_.shardings) hasher.add(digest_of(sharding));
  for (const auto& [label, sharding, tensors] : tables_.buffers) {
    hasher.add(label.name, label.dtype, label.delivery, label.with_previous, sharding, tensors);
  }
  tables_.digest = hasher.digest();
  return Layout(std::make_shared<const LayoutTables>(std::move(tables_)));
}

}  // namespace reshard
