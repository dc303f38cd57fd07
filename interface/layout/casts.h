// These say which types an update converts to one another.
#pragma once

#include <string_view>

#include <reshard/dtype.h>

namespace reshard {

/// Whether `dtype` is one of the three that are cast to one another.
[[nodiscard]] constexpr bool is_castable(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

[[nodiscard]] constexpr bool can_deliver(DType from, DType to) {
  return from == to || (is_castable(from) && is_castable(to));
}

/// The name that PyTorch and config.json use, such as "bfloat16".
[[nodiscard]] std::string_view torch_name(DType dtype);

}  // namespace reshard
