#include "resharder/cpu/tally_sheet.h"

#include <thread>
#include <vector>

#include "support/catch.h"

namespace reshard::test {

TEST_CASE("sheets lose nothing, though they fill up and share their tallies") {
  constexpr std::uint32_t kTallies = 1000;
  constexpr std::uint32_t kRounds = 50;
  std::vector<Tally> tallies(kTallies);
  const auto add_twice_a_round = [&] {
    TallySheet sheet(tallies);
    for (std::uint32_t addition = 0; addition < 2 * kRounds * kTallies; ++addition) {
      const std::uint32_t tally = addition / 2 % kTallies;
      sheet.add(tally, {tally, 1}, 3);
    }
  };
  {
    const std::jthread other(add_twice_a_round);
    add_twice_a_round();
  }
  constexpr std::uint32_t kAdditions = 4 * kRounds;
  for (std::uint32_t tally = 0; tally < kTallies; ++tally) {
    REQUIRE(tallies[tally].digest == Digest{kAdditions * tally, kAdditions});
    REQUIRE(tallies[tally].elements == std::int64_t{3} * kAdditions);
  }
}

}  // namespace reshard::test
