#include <array>

#include <reshard/dtype.h>

#include "interface/layout/casts.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

struct Description {
  DType dtype;
  std::int64_t size;
  std::string_view name;
  std::string_view torch_name;
  std::string_view short_name = {};
};

// In the order of the enumerators.
constexpr std::array kTypes{
    Description{DType::f32, 4, "F32", "float32", "fp32"},
    Description{DType::bf16, 2, "BF16", "bfloat16", "bf16"},
    Description{DType::f16, 2, "F16", "float16", "fp16"},
    Description{DType::f64, 8, "F64", "float64"},
    Description{DType::f8_e4m3, 1, "F8_E4M3", "float8_e4m3fn"},
    Description{DType::f8_e5m2, 1, "F8_E5M2", "float8_e5m2"},
    Description{DType::f8_e8m0, 1, "F8_E8M0", "float8_e8m0fnu"},
    Description{DType::i8, 1, "I8", "int8"},
    Description{DType::i16, 2, "I16", "int16"},
    Description{DType::i32, 4, "I32", "int32"},
    Description{DType::i64, 8, "I64", "int64"},
    Description{DType::u8, 1, "U8", "uint8"},
    Description{DType::u16, 2, "U16", "uint16"},
    Description{DType::u32, 4, "U32", "uint32"},
    Description{DType::u64, 8, "U64", "uint64"},
    Description{DType::boolean, 1, "BOOL", "bool"},
    Description{DType::c64, 8, "C64", "complex64"},
};

const Description& describe(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::int64_t size_of(DType dtype) { return describe(dtype).size; }

std::string_view to_string(DType dtype) { return describe(dtype).name; }

std::string_view torch_name(DType dtype) { return describe(dtype).torch_name; }

DType parse_dtype(std::string_view name) {
  for (const Description& type : kTypes) {
    if (name == type.name || name == type.torch_name || (!name.empty() && name == type.short_name)) return type.dtype;
  }
  fail("'{}' is not an element type that reshard knows", name);
}

}  // namespace reshard
