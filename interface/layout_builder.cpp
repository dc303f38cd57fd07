#include "interface/layout_builder.h"

#include <algorithm>

#include "interface/fail.h"
#include "interface/geometry.h"
#include "interface/hasher.h"

namespace reshard {
namespace {

/// Leaves out the ranks.
std::uint64_t digest_of_contents(const Share& share) {
  Hasher hasher;
  hasher.add(share.shape, share.padding);
  for (const Part& part : share.parts) hasher.add(part.member, part.box, part.offset, part.strides);
  return hasher.digest();
}

std::uint64_t digest_of(const Cut& cut) {
  Hasher hasher;
  for (const Shape& member : cut.members) hasher.add(member);
  for (const Share& share : cut.shares) hasher.add(share.ranks, digest_of_contents(share));
  return hasher.digest();
}

void check_within_tensor(const Part& part, const std::vector<Shape>& members) {
  if (part.member < 0 || part.member >= std::ssize(members)) {
    fail("a piece is of tensor {}, and there are {}", part.member, members.size());
  }
  if (!contains(whole(members[part.member]), part.box)) {
    fail("the piece {} is not within its tensor of shape {}", to_string(part.box), to_string(members[part.member]));
  }
}

void check_within_buffer(const Part& part, std::int64_t elements) {
  std::int64_t room = part.offset < 0 ? -1 : elements - 1 - part.offset;
  if (part.strides.size() != part.box.size()) room = -1;
  for (std::size_t axis = 0; room >= 0 && axis < part.box.size(); ++axis) {
    const std::int64_t steps = part.box[axis].size() - 1;
    const std::int64_t stride = part.strides[axis];
    if (steps > 0) room = stride < 0 || stride > room / steps ? -1 : room - steps * stride;
  }
  if (room < 0) {
    fail("the piece {} at offset {} with strides {} is not within its buffer of {} elements", to_string(part.box),
         part.offset, to_string(part.strides), elements);
  }
}

void normalise(Share& share, const std::vector<Shape>& members) {
  const std::int64_t elements = element_count(share.shape);
  for (const Part& part : share.parts) check_within_tensor(part, members);
  std::erase_if(share.parts, [](const Part& part) { return element_count(part.box) == 0; });
  for (Part& part : share.parts) {
    if (part.strides.empty()) part.strides = row_major(shape_of(part.box));
    check_within_buffer(part, elements);
  }
  for (const Interval& range : share.padding) {
    if (!contains({{0, elements}}, {range})) {
      fail("the padding {}:{} is not within its buffer of {} elements", range.begin, range.end, elements);
    }
  }
  std::erase_if(share.padding, [](Interval range) { return range.size() == 0; });
}

std::vector<Share> join_equal(std::vector<Share> shares) {
  std::vector<Share> joined;
  std::unordered_map<std::uint64_t, std::size_t> places;
  for (Share& share : shares) {
    if (share.ranks.empty()) continue;
    const auto [place, is_new] = places.try_emplace(digest_of_contents(share), joined.size());
    Share* twin = is_new ? nullptr : &joined[place->second];
    if (twin != nullptr && twin->shape == share.shape && twin->parts == share.parts && twin->padding == share.padding) {
      twin->ranks.insert(twin->ranks.end(), share.ranks.begin(), share.ranks.end());
    } else {
      joined.push_back(std::move(share));
    }
  }
  for (Share& share : joined) std::ranges::sort(share.ranks);
  return joined;
}

void check_ranks(const Cut& cut, int count) {
  std::vector<int> ranks;
  for (const Share& share : cut.shares) ranks.insert(ranks.end(), share.ranks.begin(), share.ranks.end());
  if (ranks.empty()) fail("no rank holds it");
  std::ranges::sort(ranks);
  if (ranks.front() < 0 || ranks.back() >= count) {
    fail("there is no rank {} among {}", ranks.front() < 0 ? ranks.front() : ranks.back(), count);
  }
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    fail("rank {} holds it twice", *twice);
  }
}

}  // namespace

LayoutBuilder::LayoutBuilder(std::int64_t ranks) {
  if (ranks < 1 || ranks > kMaxRanks) fail("a layout has 1 to {} ranks, not {}", kMaxRanks, ranks);
  tables_.ranks = static_cast<int>(ranks);
}

int LayoutBuilder::add_cut(Cut cut) {
  for (const Shape& member : cut.members) static_cast<void>(element_count(member));
  for (Share& share : cut.shares) normalise(share, cut.members);
  cut.shares = join_equal(std::move(cut.shares));
  check_ranks(cut, tables_.ranks);

  const std::uint64_t digest = digest_of(cut);
  for (auto [known, end] = cut_numbers_.equal_range(digest); known != end; ++known) {
    if (tables_.cuts[known->second] == cut) return known->second;
  }
  const int number = static_cast<int>(tables_.cuts.size());
  cut_numbers_.emplace(digest, number);
  tables_.cuts.push_back(std::move(cut));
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

void LayoutBuilder::add_buffer(BufferLabel label, int cut, std::span<const Tensor> members) {
  if (!std::ranges::equal(members, tables_.cuts.at(cut).members, {}, &Tensor::shape)) {
    fail("the tensors of {} do not have the shapes that its cut was made for", label.name);
  }
  BufferRow row{std::move(label), cut, {}};
  for (const Tensor& member : members) row.tensors.push_back(add_tensor(member));
  tables_.buffers.push_back(std::move(row));
}

void LayoutBuilder::add_buffer(const Buffer& buffer, const std::vector<int>& ranks) {
  const std::pair holder{&buffer, ranks};
  add_buffer(std::span(&holder, 1));
}

void LayoutBuilder::add_buffer(std::span<const std::pair<const Buffer*, std::vector<int>>> holders) {
  Cut cut;
  std::vector<Tensor> members;
  std::unordered_map<int, int> member_of_tensor;
  for (const auto& [buffer, ranks] : holders) {
    Share& share = cut.shares.emplace_back(Share{ranks, buffer->shape, {}, buffer->padding});
    for (const Piece& piece : buffer->pieces) {
      const auto [member, is_new] = member_of_tensor.try_emplace(add_tensor(piece.tensor), members.size());
      if (is_new) {
        members.push_back(piece.tensor);
        cut.members.push_back(piece.tensor.shape);
      }
      share.parts.push_back({member->second, piece.box, piece.offset, piece.strides});
    }
  }
  const Buffer& first = *holders.front().first;
  const int number = within(first.name, [&] { return add_cut(std::move(cut)); });
  add_buffer({first.name, first.dtype, first.delivery, first.with_previous}, number, members);
}

Layout LayoutBuilder::build() && {
  Hasher hasher;
  hasher.add(tables_.ranks);
  for (const Tensor& tensor : tables_.tensors) hasher.add(tensor.name, tensor.shape);
  for (const Cut& cut : tables_.cuts) hasher.add(digest_of(cut));
  for (const auto& [label, cut, tensors] : tables_.buffers) {
    hasher.add(label.name, label.dtype, label.delivery, label.with_previous, cut, tensors);
  }
  tables_.digest = hasher.digest();
  return Layout(std::make_shared<const LayoutTables>(std::move(tables_)));
}

}  // namespace reshard
