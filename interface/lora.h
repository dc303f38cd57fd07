#pragma once

#include <string_view>

// A source offers a LoRA adapter as three logical tensors, named like the matrix W that it adapts with these suffixes.
// They stand for W + scale * (B @ A).

namespace reshard::lora {

constexpr std::string_view kA = ".lora_A";          ///< [rank, columns of W]
constexpr std::string_view kB = ".lora_B";          ///< [rows of W, rank]
constexpr std::string_view kScale = ".lora_scale";  ///< A scalar.

}  // namespace reshard::lora
