#include "backends/devices/cpu/pack_tuner.h"

#include <algorithm>

namespace reshard {
namespace {

// The reader of a streamed bucket has further to go too, and noise should not tip the choice.
constexpr double kStreamingHandicap = 1.4;

}  // namespace

void PackTuner::record(double seconds_per_byte) {
  samples_[recorded_++ % kRound] = seconds_per_byte;
  if (recorded_ % kRound != 0) return;

  // The median ignores a bucket during which the thread lost its core.
  std::ranges::nth_element(samples_, samples_.begin() + kRound / 2);
  (stores_ == Stores::cached ? cached_cost_ : streaming_cost_) = samples_[kRound / 2];

  const bool streaming_wins = streaming_cost_ * kStreamingHandicap < cached_cost_;
  const bool trial = recorded_ / kRound % kRoundsPerTrial == 1;
  stores_ = streaming_wins != trial ? Stores::streaming : Stores::cached;
}

}  // namespace reshard
