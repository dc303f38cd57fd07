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

std::unique_ptr<ShardSource> HeldRank::as_source() const {
  return std::make_unique<MemorySource>(layout_, rank_, std::vector<ConstMemory>(memory_.begin(), memory_.end()));
}

std::unique_ptr<Sink> HeldRank::as_sink() const { return std::make_unique<MemorySink>(layout_, rank_, memory_); }

void HeldRank::fill_with_noise(std::uint64_t seed) const { fill(arena_.bytes(), seed); }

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
