// Runs the fuzz targets without libFuzzer. A fault is a crash, a hang, or any error that FuzzTarget lets through.

#include <random>

#include "fuzz/targets.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

TEST_CASE("the inputs kept from libFuzzer are either accepted or refused") {
  for (const std::string_view target : fuzz_targets()) {
    const std::filesystem::path folder = data("../fuzz/inputs") / target;
    if (!std::filesystem::exists(folder)) continue;
    const std::unique_ptr<FuzzTarget> subject = fuzz_target(target);
    for (const std::filesystem::path& input : std::filesystem::directory_iterator(folder)) {
      CAPTURE(input);
      CHECK_NOTHROW(subject->accepts(read_bytes(input)));
    }
  }
}

TEST_CASE("a few changed bytes or numbers are either accepted or refused") {
  for (const std::string_view target : fuzz_targets()) {
    CAPTURE(target);
    const std::unique_ptr<FuzzTarget> subject = fuzz_target(target);
    REQUIRE(subject->accepts(subject->seed()));
    std::mt19937 random(1);
    int refused = 0;
    for (int round = 0; round < 100; ++round) {
      std::string input = subject->seed();
      for (int count = 0; count <= round % 3; ++count) {
        char& byte = input[random() % input.size()];
        byte = static_cast<char>(byte ^ (1 << random() % 8));
      }
      CAPTURE(round);
      refused += subject->accepts(input) ? 0 : 1;
      refused += subject->accepts(with_extreme_number(subject->seed(), static_cast<std::uint32_t>(random()))) ? 0 : 1;
    }
    CHECK(refused > 0);
  }
}

}  // namespace
}  // namespace reshard::test
