#include "api/staging/sparse_delta.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/devices/cpu/kernels/differences.h"

namespace reshard {
namespace {

using cuda::Change;

// A buffer goes whole if more than one of so many units has changed. That bounds the changes to a quarter of its size.
constexpr std::size_t kUnitsPerChange = 16;
constexpr std::size_t kStepBytes = std::size_t{4} << 20;

// One unit in so many is written even if it is the same, so that the checksum shows a buffer that was overwritten
// since.
constexpr std::size_t kUnitsPerSample = std::size_t{1} << 15;

std::size_t most_changes(ConstMemory buffer) { return buffer.size() / kUnitBytes / kUnitsPerChange; }
std::size_t most_samples(ConstMemory buffer) { return buffer.size() / kUnitBytes / kUnitsPerSample + 1; }

std::uint16_t unit_at(ConstMemory memory, std::size_t unit) {
  std::uint16_t value = 0;
  std::memcpy(&value, &memory[unit * kUnitBytes], kUnitBytes);
  return value;
}

}  // namespace

SparseDelta::SparseDelta(std::vector<ConstMemory> staged, std::optional<int> gpu)
    : staged_(std::move(staged)),
      gpu_(gpu ? &cuda::open_gpu(*gpu) : nullptr),
      units_(kStepBytes / kUnitBytes),
      compared_(staged_.size()) {
  std::size_t bytes = 0;
  for (const ConstMemory buffer : staged_) bytes += (most_changes(buffer) + most_samples(buffer)) * sizeof(Change);
  room_ = gpu_ != nullptr ? gpu_->allocate_pinned(bytes) : allocate_on_host(bytes);
  if (gpu_ == nullptr) return;
  received_ = gpu_->allocate_pinned(kStepBytes);
  checksum_on_gpu_ = gpu_->allocate(sizeof(checksum_));
  stream_ = gpu_->make_stream();
}

void SparseDelta::find(std::span<const ConstMemory> live) {
  is_found_ = false;
  if (live.size() != staged_.size()) return;
  changes_ = {reinterpret_cast<Change*>(room_.bytes.data()), 0};
  checksum_ = 0;
  std::size_t sparse = 0;
  std::size_t whole = 0;
  for (std::size_t index = 0; index < staged_.size(); ++index) {
    const bool is_compared = can_compare(staged_[index], live[index]) && add_changes(staged_[index], live[index]);
    compared_[index] = is_compared ? live[index].data() : nullptr;
    (is_compared ? sparse : whole) += staged_[index].size();
  }
  is_found_ = sparse > whole;
}

bool SparseDelta::can_compare(ConstMemory staged, ConstMemory live) const {
  const cuda::Address first = cuda::address_of(live.data());
  if (first == 0 || live.size() <= kUnitBytes || live.size() != staged.size() ||
      first + live.size() > Change::kAddresses)
    return false;
  if (first % kUnitBytes != 0 || live.size() % kUnitBytes != 0) return false;
  if (gpu_ == nullptr) return true;
  const cuda::Region region = gpu_->region_of(live.data());
  return region.kind == cuda::Region::Kind::device && region.ordinal == gpu_->facts().ordinal;
}

bool SparseDelta::add_changes(ConstMemory staged, ConstMemory live) {
  Change* const first = changes_.data() + changes_.size();
  Change* end = first;
  std::size_t allowed = most_changes(staged);
  std::uint64_t checksum = 0;
  for (std::size_t at = 0; at < staged.size(); at += kStepBytes) {
    const ConstMemory after = staged.subspan(at, std::min(kStepBytes, staged.size() - at));
    const ConstMemory before = fetch(live.subspan(at, after.size()));
    const std::optional<Units> changed =
        find_differences(before, after, std::span(units_).first(std::min(units_.size(), allowed)));
    if (!changed) return false;
    allowed -= changed->size();
    const auto add = [&](std::size_t unit) {
      *end = Change(cuda::address_of(&live[at + unit * kUnitBytes]), unit_at(after, unit));
      checksum += end++->mark_of(unit_at(before, unit));
    };
    for (const std::size_t unit : *changed) add(unit);
    // In fp32, the odd units have the sign and the exponent, and the even ones are often zero.
    for (std::size_t unit = 1; unit < after.size() / kUnitBytes; unit += kUnitsPerSample) {
      if (unit_at(before, unit) == unit_at(after, unit)) add(unit);
    }
  }
  changes_ = {changes_.data(), end};
  checksum_ += checksum;
  return true;
}

ConstMemory SparseDelta::fetch(ConstMemory live) const {
  if (gpu_ == nullptr) return live;
  gpu_->copy(received_.bytes.data(), live, stream_.get());
  gpu_->finish(stream_.get());
  return received_.bytes.first(live.size());
}

bool SparseDelta::apply(std::span<const Memory> live, Stream stream) {
  if (!std::exchange(is_found_, false)) return false;
  for (std::size_t index = 0; index < staged_.size(); ++index) {
    if (compared_[index] != nullptr && compared_[index] != live[index].data()) return false;
  }
  if ((gpu_ != nullptr ? scatter_on_gpu(stream) : scatter_on_host()) != checksum_) return false;
  for (std::size_t index = 0; index < staged_.size(); ++index) {
    if (compared_[index] != nullptr || staged_[index].empty()) continue;
    if (gpu_ != nullptr) {
      gpu_->copy(live[index].data(), staged_[index], stream);
    } else {
      std::ranges::copy(staged_[index], live[index].begin());
    }
  }
  if (gpu_ != nullptr) gpu_->finish(stream);
  return true;
}

std::uint64_t SparseDelta::scatter_on_host() const {
  constexpr std::size_t kAhead = 32;
  const auto target_of = [](Change change) {
    return reinterpret_cast<std::byte*>(change.address());  // NOLINT(performance-no-int-to-ptr)
  };
  std::uint64_t checksum = 0;
  for (std::size_t index = 0; index < changes_.size(); ++index) {
    __builtin_prefetch(target_of(changes_[std::min(index + kAhead, changes_.size() - 1)]), 1);
    const Change change = changes_[index];
    const std::uint16_t value = change.value();
    checksum += change.mark_of(unit_at({target_of(change), kUnitBytes}, 0));
    std::memcpy(target_of(change), &value, kUnitBytes);
  }
  return checksum;
}

std::uint64_t SparseDelta::scatter_on_gpu(Stream stream) const {
  const Memory sum = received_.bytes.first(sizeof(checksum_));
  std::ranges::fill(sum, std::byte());
  gpu_->copy(checksum_on_gpu_.bytes.data(), sum, stream);
  gpu_->launch(cuda::Scatter{cuda::address_of(changes_.data()), changes_.size(),
                             cuda::address_of(checksum_on_gpu_.bytes.data())},
               stream);
  gpu_->copy(sum.data(), checksum_on_gpu_.bytes, stream);
  gpu_->finish(stream);
  std::uint64_t checksum = 0;
  std::memcpy(&checksum, sum.data(), sum.size());
  return checksum;
}

}  // namespace reshard
