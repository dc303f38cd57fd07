#pragma once

#include "backends/devices/cuda/kernels/copy.h"
#include "interface/support/small_floats.h"

// The encoder of block FP8, for a few neighbours in one block. Each value is rounded to bf16 first.

namespace reshard::cuda {

template <int kCount>
struct Floats {
  float values[kCount];
};

template <class Machine>
[[nodiscard]] RESHARD_HOST_DEVICE std::uint16_t to_bf16(Machine& machine, float value) {
  return static_cast<std::uint16_t>(cast(machine, DType::f32, DType::bf16, std::bit_cast<std::uint32_t>(value)));
}

/// As bf16, compared as bits, so a NaN or an infinity wins.
template <class Machine, int kCount>
[[nodiscard]] RESHARD_HOST_DEVICE std::uint32_t largest_magnitude(Machine& machine, const Floats<kCount>& some) {
  std::uint32_t most = 0;
  RESHARD_UNROLLED
  for (const float value : some.values) most = std::max(most, to_bf16(machine, value) & 0x7fffU);
  return most;
}

/// The first code is the lowest byte.
template <class Machine, int kCount>
[[nodiscard]] RESHARD_HOST_DEVICE std::uint64_t encode_e4m3(Machine& machine, const Floats<kCount>& some,
                                                            float multiplier) {
  std::uint64_t bytes = 0;
  RESHARD_UNROLLED
  for (int index = 0; index < kCount; ++index) {
    bytes |= std::uint64_t{fp8::encode(fp8::from_bf16(to_bf16(machine, some.values[index])) * multiplier)} << 8 * index;
  }
  return bytes;
}

}  // namespace reshard::cuda
