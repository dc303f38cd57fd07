#include "interface/overflow.h"

#include <fmt/core.h>

#include "interface/layout/geometry.h"

namespace reshard {

OverflowError::OverflowError(const Overflow& overflow)
    : InputError(describe_overflow("a weight", {}, overflow.to)), where(overflow) {}

std::string describe_overflow(std::string_view tensor, const Shape& index, DType to) {
  return fmt::format("{}{} is too large for {} and would become infinite; {}", tensor,
                     index.empty() ? "" : to_string(index), to_string(to),
                     to == DType::f16 ? "F16 ends at 65504, so give the target bf16 or fp32"
                                      : "see whether the training has diverged");
}

}  // namespace reshard
