#pragma once

#include <cstdint>
#include <string_view>

namespace reshard {

/// A DType is an element type. f32, bf16 and f16 are cast to one another; the others only pass through.
enum class DType : std::uint8_t {
  f32,
  bf16,
  f16,
  f64,
  f8_e4m3,
  f8_e5m2,
  f8_e8m0,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  boolean,
  c64,
};

/// Bytes per element.
[[nodiscard]] std::int64_t size_of(DType dtype);

/// The name that safetensors uses, such as "BF16".
[[nodiscard]] std::string_view to_string(DType dtype);

/// Reads a safetensors name ("BF16"), a PyTorch name ("bfloat16"), or "fp32", "bf16" or "fp16".
/// Throws InputError for any other.
[[nodiscard]] DType parse_dtype(std::string_view name);

}  // namespace reshard
