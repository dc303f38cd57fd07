#pragma once

#include <cstdint>

#include "backends/devices/cpu/copy_digester.h"
#include "backends/devices/cpu/kernels/copy.h"
#include "backends/devices/cpu/kernels/tile.h"

// The encoder of block FP8. Each function uses the best instructions that this CPU has, and gives the same bytes on
// all.

namespace reshard {

/// Raises each of `largest` to the largest magnitude in its column of `values`. Both are bf16, compared as bits, so a
/// NaN or an infinity wins.
void raise_to_column_maxima(const Tile& values, std::uint16_t* largest);

/// Writes the bf16 `values`, which lie within one row of blocks, to the same box `to` as e4m3. `multipliers` starts
/// with the first column's block, and takes no value beyond e4m3's range by more than half a step.
void encode_row_of_blocks(const Tile& values, const float* multipliers, const Tile& to, Stores stores,
                          CopyDigester& digester);

}  // namespace reshard
