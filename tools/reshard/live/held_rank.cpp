#include "live/held_rank.h"

#include <algorithm>
#include <cstring>

#include "interface/geometry.h"
#include "interface/layout_tables.h"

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

HeldRank::HeldRank(const Layout& layout, int rank) : layout_(layout), rank_(rank) {
  const std::vector<Holding> held = holdings(layout, rank);
  std::int64_t bytes = 0;
  for (const Holding& holding : held) bytes += round_up(holding.bytes(), kTensorAlignment);
  arena_ = Mapping::anonymous(bytes);
  Memory rest = arena_.bytes();
  for (const Holding& holding : held) {
    memory_.push_back(rest.first(holding.bytes()));
    rest = rest.subspan(round_up(holding.bytes(), kTensorAlignment));
  }
}

void HeldRank::mirror_on(const cuda::Gpu* gpu) {
  gpu_ = gpu;
  if (gpu != nullptr) mirror_ = gpu->allocate(arena_.bytes().size());
  upload();
}

void HeldRank::upload() const {
  if (gpu_ == nullptr) return;
  gpu_->copy(mirror_.bytes.data(), arena_.bytes(), nullptr);
  gpu_->finish(nullptr);
}

void HeldRank::fetch() const {
  if (gpu_ == nullptr) return;
  gpu_->copy(arena_.bytes().data(), mirror_.bytes, nullptr);
  gpu_->finish(nullptr);
}

std::vector<Memory> HeldRank::live_memory() const {
  std::vector<Memory> live = memory_;
  if (gpu_ == nullptr) return live;
  for (Memory& memory : live) memory = mirror_.bytes.subspan(memory.data() - arena_.bytes().data(), memory.size());
  return live;
}

std::unique_ptr<ShardSource> HeldRank::as_source() const {
  const std::vector<Memory> live = live_memory();
  return std::make_unique<MemorySource>(layout_, rank_, std::vector<ConstMemory>(live.begin(), live.end()));
}

std::unique_ptr<Sink> HeldRank::as_sink() const { return std::make_unique<MemorySink>(layout_, rank_, live_memory()); }

void HeldRank::fill_with_noise(std::uint64_t seed) const {
  fill(arena_.bytes(), seed);
  upload();
}

void HeldRank::fill_padding_with_noise() const {
  auto memory = memory_.begin();
  for (const Holding& holding : holdings(layout_, rank_)) {
    const std::int64_t size = size_of(holding.row->label.dtype);
    for (const Interval& range : holding.share->padding)
      fill(memory->subspan(range.begin * size, range.size() * size), 0);
    ++memory;
  }
}

}  // namespace reshard::cli
