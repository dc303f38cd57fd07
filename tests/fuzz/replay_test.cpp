// Runs the fuzz targets without libFuzzer. A fault is a crash, a hang, or any error that Specimen lets through.

#include <random>

#include "fuzz/specimen.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

TEST_CASE("the inputs kept from libFuzzer are either accepted or refused") {
  for (const std::string_view target : fuzz_targets()) {
    const std::unique_ptr<Specimen> specimen = specimen_for(target);
    for (const std::filesystem::path& input : std::filesystem::directory_iterator(data("../fuzz/inputs") / target)) {
      CAPTURE(input);
      CHECK_NOTHROW(specimen->accepts(read_bytes(input)));
    }
  }
}

TEST_CASE("a few changed bytes or numbers are either accepted or refused") {
  for (const std::string_view target : fuzz_targets()) {
    CAPTURE(target);
    const std::unique_ptr<Specimen> specimen = specimen_for(target);
    REQUIRE(specimen->accepts(specimen->seed()));
    std::mt19937 random(1);
    int refused = 0;
    for (int round = 0; round < 100; ++round) {
      std::string input = specimen->seed();
      for (int count = 0; count <= round % 3; ++count) {
        char& byte = input[random() % input.size()];
        byte = static_cast<char>(byte ^ (1 << random() % 8));
      }
      CAPTURE(round);
      refused += specimen->accepts(input) ? 0 : 1;
      refused += specimen->accepts(with_extreme_number(specimen->seed(), static_cast<std::uint32_t>(random()))) ? 0 : 1;
    }
    CHECK(refused > 0);
  }
}

}  // namespace
}  // namespace reshard::test
