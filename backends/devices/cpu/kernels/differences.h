#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <reshard/source.h>

namespace reshard {

/// Memory is compared in units of so many bytes, whatever the types in it.
constexpr std::size_t kUnitBytes = 2;

/// The numbers of some units, in order.
using Units = std::span<const std::uint32_t>;

/// The units in which `a` and `b` differ, as the start of `room`, or nothing if they are more than it holds.
/// The two have one size, of under 2^32 whole units. It is fastest if only `b` has to come from memory.
[[nodiscard]] std::optional<Units> find_differences(ConstMemory a, ConstMemory b, std::span<std::uint32_t> room);

}  // namespace reshard
