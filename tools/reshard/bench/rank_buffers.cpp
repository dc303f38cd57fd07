#include "bench/rank_buffers.h"

#include <algorithm>
#include <cstring>

#include "interface/layout/geometry.h"
#include "interface/layout/join.h"

namespace reshard::cli {
namespace {

constexpr std::int64_t kTensorAlignment = 64;

void fill(Memory memory, std::uint64_t seed) {
  for (std::size_t at = 0; at < memory.size(); at += sizeof(seed)) {
    const std::uint64_t noise = (at + seed + 1) * 0x9e3779b97f4a7c15;
    if (memory.size() - at >= sizeof(noise)) {
      std::memcpy(&memory[at], &noise, sizeof(noise));
    } else {
      std::memcpy(&memory[at], &noise, memory.size() - at);
    }
  }
}

}  // namespace

Layout without_addends(const Layout& layout) {
  const LayoutTables& tables = tables_of(layout);
  if (tables.addends.empty()) return layout;
  return with_shardings(layout, tables.ranks, [](Sharding& sharding) {
    for (Shard& shard : sharding.shards) {
      for (Slice& slice : shard.slices) slice.addend = 0;
    }
  });
}

RankBuffers::RankBuffers(const Layout& layout, int rank) : layout_(layout), rank_(rank) {
  const std::vector<LocalBuffer> held = local_buffers(layout, rank);
  std::int64_t bytes = 0;
  for (const LocalBuffer& local_buffer : held) bytes += round_up(local_buffer.bytes(), kTensorAlignment);
  arena_ = Mapping::anonymous(bytes);
  Memory rest = arena_.bytes();
  for (const LocalBuffer& local_buffer : held) {
    memory_.push_back(rest.first(local_buffer.bytes()));
    rest = rest.subspan(round_up(local_buffer.bytes(), kTensorAlignment));
  }
}

void RankBuffers::copy_to(const cuda::Gpu* gpu) {
  gpu_ = gpu;
  if (gpu != nullptr) device_copy_ = gpu->allocate(arena_.bytes().size());
  upload();
}

void RankBuffers::upload() const {
  if (gpu_ == nullptr) return;
  gpu_->copy(device_copy_.bytes.data(), arena_.bytes(), nullptr);
  gpu_->finish(nullptr);
}

void RankBuffers::fetch() const {
  if (gpu_ == nullptr) return;
  gpu_->copy(arena_.bytes().data(), device_copy_.bytes, nullptr);
  gpu_->finish(nullptr);
}

std::vector<Memory> RankBuffers::live_memory() const {
  std::vector<Memory> live = memory_;
  if (gpu_ == nullptr) return live;
  for (Memory& memory : live) memory = device_copy_.bytes.subspan(memory.data() - arena_.bytes().data(), memory.size());
  return live;
}

std::unique_ptr<ShardSource> RankBuffers::as_source() const {
  const std::vector<Memory> live = live_memory();
  return std::make_unique<MemorySource>(layout_, rank_, std::vector<ConstMemory>(live.begin(), live.end()));
}

std::unique_ptr<Sink> RankBuffers::as_sink() const {
  return std::make_unique<MemorySink>(layout_, rank_, live_memory());
}

void RankBuffers::fill_with_noise(std::uint64_t seed) const {
  fill(arena_.bytes(), seed);
  upload();
}

void RankBuffers::fill_padding_with_noise() const {
  auto memory = memory_.begin();
  for (const LocalBuffer& local_buffer : local_buffers(layout_, rank_)) {
    const std::int64_t size = size_of(local_buffer.row->label.dtype);
    for (const Interval& range : local_buffer.shard->padding)
      fill(memory->subspan(range.begin * size, range.size() * size), 0);
    ++memory;
  }
}

}  // namespace reshard::cli
