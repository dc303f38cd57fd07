#include "backends/checkpoints/compare/values.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>

#include <Eigen/Core>

namespace reshard {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <class Stored, class Convert = std::identity>
void decode_as(const std::byte* bytes, std::span<double> values, Convert convert = {}) {
  for (std::size_t index = 0; index < values.size(); ++index) {
    Stored stored;
    std::memcpy(&stored, bytes + index * sizeof stored, sizeof stored);
    values[index] = static_cast<double>(convert(stored));
  }
}

float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

float from_f16(std::uint16_t bits) { return Eigen::numext::bit_cast<Eigen::half>(bits); }

/// The high byte of a half.
float from_e5m2(std::uint8_t bits) { return from_f16(static_cast<std::uint16_t>(bits << 8)); }

/// It has no infinities, and a bias of 7 where a half has 15.
double from_e4m3(std::uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return kNan;
  return 256.0 * from_f16(static_cast<std::uint16_t>((bits & 0x80) << 8 | (bits & 0x7f) << 7));
}

double from_e8m0(std::uint8_t bits) { return bits == 0xff ? kNan : std::ldexp(1.0, bits - 127); }

template <class Narrow>
bool is_cast_to(std::span<const double> wide, std::span<const double> narrow) {
  return std::ranges::equal(wide, narrow, [](double from, double to) {
    if (std::isfinite(from) && !std::isfinite(to)) return false;
    return static_cast<float>(Narrow(static_cast<float>(from))) == to || (std::isnan(from) && std::isnan(to));
  });
}

}  // namespace

void decode(DType dtype, const std::byte* bytes, std::span<double> values) {
  switch (dtype) {
    case DType::f32:
      return decode_as<float>(bytes, values);
    case DType::bf16:
      return decode_as<std::uint16_t>(bytes, values, [](std::uint16_t bits) { return from_bf16(bits); });
    case DType::f16:
      return decode_as<std::uint16_t>(bytes, values, [](std::uint16_t bits) { return from_f16(bits); });
    case DType::f64:
      return decode_as<double>(bytes, values);
    case DType::f8_e4m3:
      return decode_as<std::uint8_t>(bytes, values, from_e4m3);
    case DType::f8_e5m2:
      return decode_as<std::uint8_t>(bytes, values, from_e5m2);
    case DType::f8_e8m0:
      return decode_as<std::uint8_t>(bytes, values, from_e8m0);
    case DType::i8:
      return decode_as<std::int8_t>(bytes, values);
    case DType::i16:
      return decode_as<std::int16_t>(bytes, values);
    case DType::i32:
      return decode_as<std::int32_t>(bytes, values);
    case DType::i64:
      return decode_as<std::int64_t>(bytes, values);
    case DType::u8:
    case DType::boolean:
      return decode_as<std::uint8_t>(bytes, values);
    case DType::u16:
      return decode_as<std::uint16_t>(bytes, values);
    case DType::u32:
      return decode_as<std::uint32_t>(bytes, values);
    case DType::u64:
      return decode_as<std::uint64_t>(bytes, values);
    case DType::c64:
      return decode_as<std::array<float, 2>>(bytes, values, [](auto parts) { return std::hypot(parts[0], parts[1]); });
  }
}

double value_at(DType dtype, const std::byte* bytes) {
  double value = 0;
  decode(dtype, bytes, {&value, 1});
  return value;
}

bool is_cast_of(std::span<const double> wide, std::span<const double> narrow, DType dtype) {
  return dtype == DType::bf16 ? is_cast_to<Eigen::bfloat16>(wide, narrow) : is_cast_to<Eigen::half>(wide, narrow);
}

}  // namespace reshard
