// This turns boxes into the strided copies that a device runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <reshard/box.h>

#include "interface/device.h"

namespace reshard {

/// Where a box lies in a numbered buffer.
struct MemoryView {
  std::int32_t buffer = 0;
  DType dtype = DType::u8;
  std::int64_t offset = 0;                ///< Of the box's first corner, in bytes.
  std::span<const std::int64_t> strides;  ///< In elements.
};

/// Where a box lies in its tensor, for copies that are digested.
struct DigestSlot {
  std::int32_t partial = Copy::Place::kNoPartial;
  std::span<const std::int64_t> strides = {};  ///< Of the whole tensor, row-major.
};

/// Appends the copies that move the elements `range` of `box`, counted row-major, between two views of it.
/// Runs that continue one another or the table's last, or repeat it at even steps, become one copy.
/// The range has under 2^31 elements.
void append_copies(std::vector<Copy>& table, const Box& box, Interval range, const MemoryView& from,
                   const MemoryView& to, const DigestSlot& entry = {});

}  // namespace reshard
