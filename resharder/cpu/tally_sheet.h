#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "interface/copy.h"

namespace reshard {

/// One thread's additions to tallies that others add to as well. An atomic addition waits for all the streaming stores
/// under way, so they are collected here, and made together.
class TallySheet {
 public:
  explicit TallySheet(std::span<Tally> tallies = {}) : tallies_(tallies) {}  // NOLINT(*-member-init)
  TallySheet(const TallySheet&) = delete;
  TallySheet& operator=(const TallySheet&) = delete;
  ~TallySheet() { hand_in(); }

  [[nodiscard]] bool has_tallies() const { return !tallies_.empty(); }
  [[nodiscard]] std::uint64_t key_of(std::int64_t tally) const { return tallies_[tally].key; }

  void add(std::int64_t tally, Digest digest, std::int64_t elements) {
    if (filled_ == 0 || lines_[filled_ - 1].tally != tally) {
      if (filled_ == lines_.size()) hand_in();
      lines_[filled_++] = {tally, 0, 0, 0};
    }
    Line& line = lines_[filled_ - 1];
    line.high += digest.high;
    line.low += digest.low;
    line.elements += elements;
  }

 private:
  /// Plain numbers, so that a new sheet need not be cleared.
  struct Line {
    std::int64_t tally;
    std::uint32_t high;
    std::uint32_t low;
    std::int64_t elements;
  };

  void hand_in();

  std::span<Tally> tallies_;
  std::array<Line, 128> lines_;
  std::size_t filled_ = 0;
};

}  // namespace reshard
