#include <algorithm>

#include <reshard/memory.h>

#include "backends/devices/cuda/gpu.h"
#include "interface/layout/tables.h"
#include "interface/memory_checks.h"

namespace reshard {

MemorySink::MemorySink(Layout layout, int rank, std::vector<Memory> memory)
    : layout_(std::move(layout)), rank_(rank), memory_(std::move(memory)) {
  // A wrong rank is left for Connection, which refuses it on every process.
  if (rank < 0 || rank >= layout_.ranks()) return;
  const std::vector<LocalBuffer> held = local_buffers(layout_, rank);
  for (std::size_t index = 0; index < held.size(); ++index) {
    const BufferLabel& label = held[index].row->label;
    if (label.delivery == Delivery::shards) continue;
    taken_.push_back({index, label.name, static_cast<std::size_t>(held[index].bytes())});
  }
}

Memory MemorySink::memory_for(const Taken& buffer) const {
  const Memory memory = buffer.index < memory_.size() ? memory_[buffer.index] : Memory();
  check_memory(memory, static_cast<std::int64_t>(buffer.bytes), buffer.name);
  return memory;
}

std::span<const Memory> MemorySink::begin(Version /*version*/) {
  // The update checks only the memory that it writes itself, and take() would find a fault too late.
  for (const Taken& buffer : taken_) static_cast<void>(memory_for(buffer));
  return memory_;
}

void MemorySink::take(const TensorGroup& group) {
  const cuda::Gpu* gpu = group.device ? &cuda::open_gpu(*group.device) : nullptr;
  for (const TensorGroup::Entry& entry : group.entries) {
    const Memory memory = memory_for({entry.index, entry.name, entry.bytes.size()});
    if (gpu != nullptr) {
      gpu->copy(memory.data(), entry.bytes, group.stream);
    } else {
      std::copy(entry.bytes.begin(), entry.bytes.end(), memory.begin());
    }
  }
}

void MemorySink::commit(Version version) {
  version_ = version;
  has_weights_ = true;
}

void MemorySink::abort(Aftermath aftermath) noexcept {
  if (aftermath == Aftermath::incomplete) lose_weights();
}

std::span<const ConstMemory> MemorySink::weights() {
  shown_.assign(memory_.begin(), memory_.end());
  return shown_;
}

}  // namespace reshard
