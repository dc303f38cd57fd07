// The kernels of block FP8, with every instruction set that this CPU has.

#include "backends/devices/cpu/kernels/quantize.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "interface/digest.h"
#include "interface/support/posix.h"
#include "interface/support/small_floats.h"
#include "support/catch.h"
#include "support/instruction_sets.h"
#include "support/random.h"

namespace reshard::test {
namespace {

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

/// The first bf16 from `least` to `largest`, of either sign, that some instruction set gives another code than the
/// nearest.
std::string first_wrong_code(int least, int largest, float multiplier) {
  std::vector<std::uint16_t> values;
  std::vector<std::uint8_t> expected;
  for (int bits = 2 * least; bits <= 2 * largest + 1; ++bits) {
    values.push_back(static_cast<std::uint16_t>(bits / 2 | bits % 2 << 15));
    expected.push_back(nearest_e4m3(fp8::from_bf16(values.back()) * multiplier));
    if (fp8::encode(fp8::from_bf16(values.back()) * multiplier) != expected.back()) return std::to_string(bits);
  }
  // It starts within a block, so the first has a tail that no vector takes.
  const Rect rect{{0, 1}, {5, 5 + std::ssize(values)}};
  const std::vector<float> multipliers(values.size() / 128 + 2, multiplier);
  std::string wrong = "none";
  with_each_instruction_set([&] {
    std::vector<std::uint8_t> codes(values.size());
    const Copy undigested;
    DigestAccumulator none;
    CopyDigester idle(undigested, none);
    encode_row_of_blocks(Tile::packed(rect, DType::bf16, values.data()), multipliers.data(),
                         Tile::packed(rect, DType::f8_e4m3, codes.data()), Stores::cached, idle);
    if (codes != expected) wrong = std::to_string(std::ranges::mismatch(codes, expected).in1 - codes.begin());
  });
  return wrong;
}

TEST_CASE("every bf16 up to a block's largest is rounded to the nearest e4m3") {
  const auto multiplier_for = [](int largest) {
    return fp8::multiplier(fp8::from_bf16(static_cast<std::uint16_t>(largest)));
  };
  // 448, where products tie; the largest bf16; one whose multiplier all but overflows; and those at which subnormals
  // come to matter.
  for (const int largest : {0x43e0, 0x7f7f, 0x03e1, 0x07e1, 0x0861, 0x08e1, 0x0961}) {
    CAPTURE(largest);
    CHECK(first_wrong_code(0, largest, multiplier_for(largest)) == "none");
  }
  // Each fraction has a table of its own. Below these 19 binades all is zero.
  for (int fraction = 0; fraction < 128; ++fraction) {
    const int largest = 0x0a00 + fraction % 16 * 0x700 + fraction;
    CAPTURE(largest);
    CHECK(first_wrong_code(largest - 19 * 128, largest, multiplier_for(largest)) == "none");
  }
  // No block has this one, so there is no table for it.
  CHECK(first_wrong_code(0x3600, 0x3f80, 0x1.0101p8F) == "none");
}

TEST_CASE("codes are digested as they are written, through the cache or past it") {
  const int width = GENERATE(128, 2432, 700);
  const int first_column = width == 700 ? 100 : 128;
  const Stores stores = GENERATE(Stores::cached, Stores::streaming);
  const bool is_one_row = GENERATE(false, true);
  CAPTURE(width, stores, is_one_row);
  const Rect rect{{0, 19}, {first_column, first_column + width}};
  Random random(1);
  std::vector<std::uint16_t> values(rect.elements());
  for (std::uint16_t& value : values)
    value = static_cast<std::uint16_t>(random.between(0x3c00, 0x43e0) | random.between(0, 1) << 15);
  const std::vector<float> multipliers{1, 0.5, 1, 1, 0.25, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0.5, 1};
  Copy copy{{}, {.dtype = DType::f8_e4m3}, 19, width, {1000, is_one_row ? width : 5000, 1, 0}};
  std::vector<std::uint8_t> expected;
  Digest digest;
  for (std::int64_t at = 0; at < rect.elements(); ++at) {
    const float multiplier = multipliers[(first_column + at % width) / 128 - first_column / 128];
    expected.push_back(nearest_e4m3(fp8::from_bf16(values[at]) * multiplier));
    digest += digest::term(7, 1000 + at / width * copy.place.row_stride + at % width,
                           digest::word_of(DType::f8_e4m3, expected.back()));
  }
  if (is_one_row) copy.columns *= std::exchange(copy.rows, 1);
  with_each_instruction_set([&] {
    const Mapping codes = Mapping::anonymous(values.size());
    std::array partials{PartialDigest{7}};
    {
      DigestAccumulator accumulator(partials);
      CopyDigester digester(copy, accumulator);
      encode_row_of_blocks(Tile::packed(rect, DType::bf16, values.data()), multipliers.data(),
                           Tile::packed(rect, DType::f8_e4m3, codes.bytes().data()), stores, digester);
    }
    CHECK(std::ranges::equal(codes.bytes(), std::as_bytes(std::span(expected))));
    CHECK((partials[0].digest == digest && partials[0].elements == std::ssize(values)));
  });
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
