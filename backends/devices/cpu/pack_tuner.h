#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>

#include "backends/devices/cpu/kernels/copy.h"

namespace reshard {

/// Chooses how one thread writes buckets, from the time that it takes.
///
/// If the reader shares a cache with the sender, the bucket should stay there. If not, as across sockets or
/// chiplets, taking each line back from the reader costs up to three times as much as going through memory.
/// Processes move, and a virtual machine hides where they run, so only measuring can tell.
class PackTuner {
 public:
  /// The choice is made anew after this many buckets,
  static constexpr std::size_t kRound = 16;
  /// and one round in this many tries what was slower.
  static constexpr std::size_t kRoundsPerTrial = 32;

  [[nodiscard]] Stores stores() const { return stores_; }

  /// What a bucket took, written with stores().
  void record(double seconds_per_byte) {
    samples_[recorded_++ % kRound] = seconds_per_byte;
    if (recorded_ % kRound != 0) return;

    // The median ignores a bucket during which the thread lost its core.
    std::ranges::nth_element(samples_, samples_.begin() + kRound / 2);
    (stores_ == Stores::cached ? cached_cost_ : streaming_cost_) = samples_[kRound / 2];

    const bool streaming_wins = streaming_cost_ * kStreamingPenalty < cached_cost_;
    const bool trial = recorded_ / kRound % kRoundsPerTrial == 1;
    stores_ = streaming_wins != trial ? Stores::streaming : Stores::cached;
  }

 private:
  // The reader of a streamed bucket has further to go too, and noise should not decide the choice.
  static constexpr double kStreamingPenalty = 1.4;

  Stores stores_ = Stores::cached;
  std::array<double, kRound> samples_{};
  std::size_t recorded_ = 0;
  double cached_cost_ = 0;
  double streaming_cost_ = std::numeric_limits<double>::infinity();
};

}  // namespace reshard
