// The kernels of block FP8, with every instruction set that this CPU has.

#include "transforms/fp8_kernels.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <hwy/targets.h>

#include "support/catch.h"
#include "support/random.h"
#include "transforms/e4m3.h"

namespace reshard::test {
namespace {

using transforms::Rect;
using transforms::Tile;

double e4m3_magnitude(int code) { return code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10); }

/// The code of the nearest value, or the even one of two.
std::uint8_t nearest_e4m3(float value) {
  static const std::vector<double> midpoints = [] {
    std::vector<double> all(126);
    for (int code = 0; code < std::ssize(all); ++code)
      all[code] = (e4m3_magnitude(code) + e4m3_magnitude(code + 1)) / 2;
    return all;
  }();
  const auto above = std::ranges::lower_bound(midpoints, std::abs(value));
  auto code = above - midpoints.begin();
  if (above != midpoints.end() && *above == std::abs(value)) code += code % 2;
  return static_cast<std::uint8_t>(code + (std::signbit(value) ? 0x80 : 0));
}

template <class Action>
void with_each_instruction_set(Action action) {
  for (std::int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    INFO(hwy::TargetName(left & -left));
    hwy::SetSupportedTargetsForTest(left & -left);
    action();
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST_CASE("every bf16 up to a block's largest is rounded to the nearest e4m3") {
  // 448, where products tie; 1 and 0.0199; the largest bf16; and one whose multiplier all but overflows.
  for (const int largest : {0x43e0, 0x3f80, 0x3ca3, 0x7f7f, 0x03e1}) {
    CAPTURE(largest);
    const float multiplier = fp8::multiplier(fp8::from_bf16(static_cast<std::uint16_t>(largest)));
    std::vector<std::uint16_t> values;
    std::vector<std::uint8_t> expected;
    for (int bits = 0; bits <= 2 * largest + 1; ++bits) {
      values.push_back(static_cast<std::uint16_t>(bits / 2 | bits % 2 << 15));
      expected.push_back(nearest_e4m3(fp8::from_bf16(values.back()) * multiplier));
    }
    // It starts within a block, so each block has a tail that no vector takes.
    const Rect rect{{0, 1}, {5, 5 + std::ssize(values)}};
    const std::vector<float> multipliers(values.size() / 128 + 2, multiplier);
    with_each_instruction_set([&] {
      std::vector<std::uint8_t> codes(values.size());
      encode_row_of_blocks(Tile::packed(rect, DType::bf16, values.data()), multipliers.data(),
                           Tile::packed(rect, DType::f8_e4m3, codes.data()));
      CHECK(std::ranges::mismatch(codes, expected).in1 - codes.begin() == std::ssize(codes));
    });
    CHECK(std::ranges::equal(values, expected, {},
                             [&](std::uint16_t bits) { return fp8::encode(fp8::from_bf16(bits) * multiplier); }));
  }
}

TEST_CASE("each code of e4m3 is decoded") {
  for (int code = 0; code < 0x7f; ++code) {
    CHECK(fp8::decode(static_cast<std::uint8_t>(code)) == e4m3_magnitude(code));
    CHECK(fp8::decode(static_cast<std::uint8_t>(code | 0x80)) == -e4m3_magnitude(code));
  }
  CHECK(std::isnan(fp8::decode(0x7f)));
  CHECK(std::isnan(fp8::decode(0xff)));
}

TEST_CASE("no block gets a multiplier or a scale that is not finite") {
  CHECK(fp8::multiplier(0) == 1);
  CHECK(fp8::multiplier(1e-37F) == 1);
  CHECK(fp8::power_of_two_multiplier(0) == 1);
  CHECK(fp8::power_of_two_multiplier(1e-37F) == 0x1p126F);
  CHECK(fp8::power_of_two_multiplier(448) == 1);
  CHECK(fp8::power_of_two_multiplier(450) == 0.5F);
}

TEST_CASE("the largest magnitude of each column is found") {
  constexpr std::int64_t kColumns = 77;
  Random random(1);
  std::vector<std::uint16_t> values(9 * kColumns);
  std::vector<std::uint16_t> expected(kColumns, 0x2000);
  for (std::size_t at = 0; at < values.size(); ++at) {
    values[at] = static_cast<std::uint16_t>(random.bits());
    expected[at % kColumns] = std::max<std::uint16_t>(expected[at % kColumns], values[at] % 0x8000);
  }
  with_each_instruction_set([&] {
    std::vector<std::uint16_t> largest(kColumns, 0x2000);
    raise_to_column_maxima(Tile::packed({{0, 9}, {0, kColumns}}, DType::bf16, values.data()), largest.data());
    CHECK(largest == expected);
  });
}

}  // namespace
}  // namespace reshard::test
