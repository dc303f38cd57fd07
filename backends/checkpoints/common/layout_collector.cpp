#include "backends/checkpoints/common/layout_collector.h"

#include <algorithm>

#include "interface/layout/builder.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/hasher.h"

namespace reshard::checkpoints {

LayoutCollector::LayoutCollector(int ranks) : places_(ranks) {}

void LayoutCollector::add(int rank, StoredBuffer stored) {
  Buffer& buffer = stored.buffer;
  Place& place = stored.place;
  place.file->require(place.offset, buffer.bytes());
  const int number = row_for(rank, buffer);
  Row& row = rows_[number];
  Shard shard{{}, std::move(buffer.shape), {}, std::move(buffer.padding)};
  for (Piece& piece : buffer.pieces) {
    const int tensor = tensor_number(piece.tensor, buffer.dtype, place);
    const auto [member, is_new] = row.member_of_tensor.try_emplace(tensor, row.tensors.size());
    if (is_new) row.tensors.push_back(tensor);
    shard.slices.push_back({member->second, std::move(piece.box), piece.offset, std::move(piece.strides)});
  }
  row.holders.emplace_back(rank, shard_number(std::move(shard)));
  places_.at(rank).emplace_back(number, std::move(place));
}

int LayoutCollector::row_for(int rank, const Buffer& buffer) {
  const BufferLabel label{buffer.name, buffer.dtype, buffer.delivery, buffer.with_previous};
  Namesakes& namesakes = namesakes_[label];
  if (std::exchange(namesakes.rank, rank) != rank) namesakes.used = 0;
  if (namesakes.used == namesakes.rows.size()) {
    namesakes.rows.push_back(static_cast<int>(rows_.size()));
    rows_.push_back({label});
  }
  return namesakes.rows[namesakes.used++];
}

int LayoutCollector::tensor_number(const Tensor& tensor, DType dtype, const Place& place) {
  const auto [known, is_new] = tensor_numbers_.try_emplace(tensor.name, static_cast<int>(tensors_.size()));
  if (is_new) {
    tensors_.push_back(tensor);
    types_.push_back(dtype);
  }
  if (tensors_.size() > kMaxTensors) {
    fail("{} brings the checkpoint past the limit of {} tensors", place.file->path().string(), kMaxTensors);
  }
  if (const Shape& shape = tensors_[known->second].shape; shape != tensor.shape) {
    fail("{}: {} has the shape {}, but {} in an earlier file", place.file->path().string(), tensor.name,
         to_string(tensor.shape), to_string(shape));
  }
  if (const DType first = types_[known->second]; first != dtype) {
    fail("{}: {} is {}, but {} in an earlier file", place.file->path().string(), tensor.name, to_string(dtype),
         to_string(first));
  }
  return known->second;
}

int LayoutCollector::shard_number(Shard shard) {
  Hasher hasher;
  hasher.add(shard.shape, shard.padding);
  for (const Slice& slice : shard.slices) hasher.add(slice.member, slice.box, slice.offset, slice.strides);
  for (auto [known, end] = shard_numbers_.equal_range(hasher.digest()); known != end; ++known) {
    if (shards_[known->second] == shard) return known->second;
  }
  shards_.push_back(std::move(shard));
  return shard_numbers_.emplace(hasher.digest(), shards_.size() - 1)->second;
}

std::pair<Layout, std::vector<std::vector<Place>>> LayoutCollector::finish() && {
  LayoutBuilder builder(std::ssize(places_));
  for (Row& slot : rows_) {
    const Row row = std::move(slot);
    Sharding sharding;
    std::vector<Tensor> members;
    for (const int tensor : row.tensors) sharding.members.push_back(members.emplace_back(tensors_[tensor]).shape);
    for (const auto& [rank, shard] : row.holders) sharding.shards.emplace_back(shards_[shard]).ranks = {rank};
    builder.add_buffer(row.label, within(row.label.name, [&] { return builder.add_sharding(std::move(sharding)); }),
                       members);
  }

  std::vector<std::vector<Place>> places;
  for (auto& slot : places_) {
    auto held = std::move(slot);
    std::ranges::sort(held, {}, &std::pair<int, Place>::first);
    places.emplace_back().reserve(held.size());
    for (auto& [row, place] : held) places.back().push_back(std::move(place));
  }
  return {std::move(builder).build(), std::move(places)};
}

}  // namespace reshard::checkpoints
