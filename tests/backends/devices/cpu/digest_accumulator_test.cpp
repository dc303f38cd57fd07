#include "backends/devices/cpu/digest_accumulator.h"

#include <thread>
#include <vector>

#include "support/catch.h"

namespace reshard::test {

TEST_CASE("accumulators lose nothing, though they fill up and share their partial digests") {
  constexpr std::uint32_t kPartials = 1000;
  constexpr std::uint32_t kRounds = 50;
  std::vector<PartialDigest> partials(kPartials);
  const auto add_twice_a_round = [&] {
    DigestAccumulator accumulator(partials);
    for (std::uint32_t addition = 0; addition < 2 * kRounds * kPartials; ++addition) {
      const std::uint32_t partial = addition / 2 % kPartials;
      accumulator.add(partial, {partial, 1}, 3);
    }
  };
  {
    const std::jthread other(add_twice_a_round);
    add_twice_a_round();
  }
  constexpr std::uint32_t kAdditions = 4 * kRounds;
  for (std::uint32_t partial = 0; partial < kPartials; ++partial) {
    REQUIRE(partials[partial].digest == Digest{kAdditions * partial, kAdditions});
    REQUIRE(partials[partial].elements == std::int64_t{3} * kAdditions);
  }
}

}  // namespace reshard::test
