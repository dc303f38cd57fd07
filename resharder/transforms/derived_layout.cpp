#include "resharder/transforms/derived_layout.h"

#include <utility>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// `sharding` with only the members that are `kept`.
Sharding keep_members(const Sharding& sharding, const std::vector<bool>& kept) {
  Sharding left;
  std::vector<int> numbers;
  for (std::size_t member = 0; member < kept.size(); ++member) {
    numbers.push_back(static_cast<int>(left.members.size()));
    if (kept[member]) left.members.push_back(sharding.members[member]);
  }
  left.shards = sharding.shards;
  for (Shard& shard : left.shards) {
    std::erase_if(shard.slices, [&](const Slice& slice) { return !kept[slice.member]; });
    for (Slice& slice : shard.slices) slice.member = numbers[slice.member];
  }
  return left;
}

}  // namespace

std::int64_t append_box(Shard& shard, Box box) {
  const std::int64_t offset = std::exchange(shard.shape[0], shard.shape[0] + element_count(box));
  shard.slices.push_back({0, std::move(box), offset});
  return offset;
}

void DerivedLayoutBuilder::add_source_buffers(const std::vector<bool>& dropped) {
  const LayoutTables& tables = source_.index.tables();
  std::map<std::pair<int, std::vector<bool>>, int> shardings;
  for (const BufferRow& row : tables.buffers) {
    std::vector<bool> kept;
    std::vector<Tensor> members;
    for (const int tensor : row.tensors) {
      kept.push_back(!dropped[tensor]);
      if (kept.back()) members.push_back(tables.tensors[tensor]);
    }
    const auto [sharding, is_new] = shardings.try_emplace({row.sharding, kept});
    if (is_new) sharding->second = builder_.add_sharding(keep_members(tables.shardings[row.sharding], kept));
    builder_.add_buffer(row.label, sharding->second, members);
    ++rows_;
  }
}

std::vector<DerivedLayoutBuilder::LocalRow> DerivedLayoutBuilder::add(int matrix, const Tensor& tensor, DType dtype,
                                                                      const BoxMap& boxes) {
  const std::span<const int> rows = source_.index.rows_of(matrix);
  std::vector<LocalRow> local_rows;
  for (int use = 0; use < std::ssize(rows); ++use, ++rows_) {
    // The planner would refuse this, but it will not see the matrix.
    if (!can_deliver(source_.type_of(rows[use]), source_.type_of(rows[0]))) {
      fail("the source holds {} as both {} and {}", source_.tensor(matrix).name, to_string(source_.type_of(rows[0])),
           to_string(source_.type_of(rows[use])));
    }
    const auto [entry, is_new] = derived_.try_emplace({source_.index.form_of(matrix), use, boxes.name, tensor.shape});
    if (is_new) entry->second = derive(matrix, use, tensor.shape, boxes);
    builder_.add_buffer({tensor.name, dtype}, entry->second.sharding, std::span(&tensor, 1));
    for (const auto& [rank, slices] : entry->second.local_slices)
      local_rows.push_back({rank, rows_, rows[use], slices});
  }
  return local_rows;
}

DerivedLayoutBuilder::Derived DerivedLayoutBuilder::derive(int matrix, int use, const Shape& shape,
                                                           const BoxMap& boxes) {
  Derived derived;
  std::map<int, Shard> shards;
  for (const TensorIndex::Region& region : source_.index.regions_of(matrix)) {
    const Box box = boxes.apply(region.box);
    for (const auto& [rank, its_use, slice] : region.replicas) {
      if (its_use != use || element_count(box) == 0) continue;
      append_box(shards.try_emplace(rank, Shard{{rank}, {0}, {}}).first->second, box);
      if (source_.placement.source_process[rank] == source_.process) derived.local_slices[rank].push_back(slice);
    }
  }
  // Every buffer needs a rank, even if it has no elements.
  if (shards.empty()) shards[0] = {{0}, {0}, {}};
  Sharding sharding{{shape}, {}};
  for (auto& [rank, shard] : shards) sharding.shards.push_back(std::move(shard));
  derived.sharding = builder_.add_sharding(std::move(sharding));
  return derived;
}

}  // namespace reshard
