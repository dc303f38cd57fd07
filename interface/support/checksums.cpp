#include "interface/support/checksums.h"

#include <algorithm>
#include <array>

#include <libdeflate.h>

namespace reshard {
namespace {

/// Of two polynomials, modulo that of CRC-32. The top bit is the constant term.
constexpr std::uint32_t crc_product(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1, b = b >> 1 ^ (b & 1) * 0xedb88320) product ^= (a >> 31) * b;
  return product;
}

/// The CRC of a record is the exclusive or of those of its parts, each shifted past the `bytes` that follow it.
std::uint32_t shifted_crc(std::uint32_t crc, std::int64_t bytes) {
  static constexpr std::array<std::uint32_t, 63> kShifts = [] {
    std::array<std::uint32_t, 63> shifts{0x80000000 >> 8};
    for (std::size_t bit = 1; bit < shifts.size(); ++bit) shifts[bit] = crc_product(shifts[bit - 1], shifts[bit - 1]);
    return shifts;
  }();
  for (std::size_t bit = 0; bytes != 0; ++bit, bytes >>= 1) {
    if ((bytes & 1) != 0) crc = crc_product(kShifts[bit], crc);
  }
  return crc;
}

}  // namespace

void Checksums::expect(Interval record, std::uint32_t crc) {
  if (record.size() == 0) return;
  if (!records_.empty() && record.begin <= records_.back().bytes.begin) is_sorted_ = false;
  records_.push_back({record, crc});
}

Checksums::Record* Checksums::find(std::int64_t offset) {
  const auto start = [](const Record& record) { return record.bytes.begin; };
  if (!is_sorted_) {
    // Tensors may share a record.
    std::ranges::stable_sort(records_, {}, start);
    const auto are_one = [&](const Record& a, const Record& b) { return start(a) == start(b); };
    records_.erase(std::unique(records_.begin(), records_.end(), are_one), records_.end());
    is_sorted_ = true;
  }
  const auto next = std::ranges::upper_bound(records_, offset, {}, start);
  return next == records_.begin() || offset >= next[-1].bytes.end ? nullptr : &next[-1];
}

Interval Checksums::Progress::claim(Interval wanted) {
  const auto found = gaps.upper_bound(wanted.begin);
  if (found == gaps.end()) return {};
  const Interval gap{found->second, found->first};
  const Interval part{std::max(gap.begin, wanted.begin), std::min(gap.end, wanted.end)};
  if (part.size() <= 0) return {};
  if (gap.begin < part.begin) gaps.emplace(part.begin, gap.begin);
  found->second = part.end;
  if (part.end == gap.end) gaps.erase(found);
  return part;
}

void Checksums::add(std::int64_t offset, std::span<const std::byte> bytes) {
  std::unique_lock lock(mutex_);
  Record* const record = bytes.empty() ? nullptr : find(offset);
  if (record == nullptr || record->is_done) return;
  const Interval all = record->bytes;
  auto known = progress_.find(all.begin);
  if (known == progress_.end())
    known = progress_.emplace(all.begin, Progress{{{all.end, all.begin}}, all.size()}).first;

  // No other thread can finish the record while this one has a part of it.
  for (Progress& progress = known->second; progress.missing > 0;) {
    const Interval part = progress.claim({offset, offset + std::ssize(bytes)});
    if (part.size() == 0) return;
    lock.unlock();
    const std::uint32_t crc =
        shifted_crc(libdeflate_crc32(0, &bytes[part.begin - offset], part.size()), all.end - part.end);
    lock.lock();
    progress.crc ^= crc;
    progress.missing -= part.size();
  }
  if (known->second.crc != record->crc && !damaged_) damaged_ = all;
  record->is_done = true;
  progress_.erase(known);
}

std::vector<Interval> Checksums::gaps() {
  const std::scoped_lock lock(mutex_);
  std::vector<Interval> all;
  for (const auto& [first, progress] : progress_) {
    for (const auto& [end, begin] : progress.gaps) all.push_back({begin, end});
  }
  return all;
}

std::optional<Interval> Checksums::damaged() {
  const std::scoped_lock lock(mutex_);
  return damaged_;
}

}  // namespace reshard
