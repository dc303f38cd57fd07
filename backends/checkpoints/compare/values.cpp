#include "backends/checkpoints/compare/values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include <Eigen/Core>

#include "interface/support/small_floats.h"

namespace reshard {
namespace {

template <class Stored, class Convert = std::identity>
void decode_as(const std::byte* bytes, std::span<double> values, Convert convert = {}) {
  for (std::size_t index = 0; index < values.size(); ++index) {
    Stored stored;
    std::memcpy(&stored, bytes + index * sizeof stored, sizeof stored);
    values[index] = static_cast<double>(convert(stored));
  }
}

template <class Stored, DType kType>
void decode_small(const std::byte* bytes, std::span<double> values) {
  decode_as<Stored>(bytes, values, [](Stored bits) { return to_float(kType, bits); });
}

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
      return decode_small<std::uint16_t, DType::bf16>(bytes, values);
    case DType::f16:
      return decode_small<std::uint16_t, DType::f16>(bytes, values);
    case DType::f64:
      return decode_as<double>(bytes, values);
    case DType::f8_e4m3:
      return decode_small<std::uint8_t, DType::f8_e4m3>(bytes, values);
    case DType::f8_e5m2:
      return decode_small<std::uint8_t, DType::f8_e5m2>(bytes, values);
    case DType::f8_e8m0:
      return decode_small<std::uint8_t, DType::f8_e8m0>(bytes, values);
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
