#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "interface/layout/tables.h"

// Every second column of a tensor is no box, but it is one of the same elements in the split shape [.., n / 2, 2].
// So where some piece is interleaved, all of that tensor's pieces, on both sides, are put in that shape. Elements keep
// their row-major positions, and so the digest stays the same.

namespace reshard {

/// The shape that boxes with `interleave` refer to. Throws InputError if it does not fit `shape`.
[[nodiscard]] Shape split_shape(Shape shape, Interleave interleave);

/// The smallest box in the tensor's own shape that holds `box`, which is not empty.
[[nodiscard]] Box bounds_of(Box box, Interleave interleave);

/// In the tensor's own indices: "[0:4, 1:6:2]".
[[nodiscard]] std::string to_string(const Box& box, Interleave interleave);

/// `count` indices from `first` on, `step` apart.
struct Indices {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t step = 1;

  [[nodiscard]] constexpr std::int64_t at(std::int64_t place) const { return first + place * step; }
};

/// The slice with `indices` along each axis of a tensor of `shape`, and one of `strides` for each.
/// Throws InputError if two axes have steps, or if a step does not divide its axis.
[[nodiscard]] Slice slice_with_steps(const Shape& shape, std::span<const Indices> indices, std::int64_t offset,
                                     Strides strides);

/// The one of the two that has several ways, if any. Throws InputError, naming `tensor`, if both do and they differ.
[[nodiscard]] Interleave common_interleave(const std::string& tensor, Interleave one, Interleave other);

/// The same elements in at most three slices with `interleave`. `slice` has that one already, or none.
[[nodiscard]] std::vector<Slice> with_interleave(const Slice& slice, Interleave interleave);

/// The same buffers, where all the slices of a tensor have its interleave.
[[nodiscard]] Layout with_uniform_interleaves(const Layout& layout);
/// Likewise, and where a tensor that `other` interleaves is so here too. Throws InputError if the two differ.
[[nodiscard]] Layout with_interleaves_of(const Layout& other, const Layout& layout);

}  // namespace reshard
