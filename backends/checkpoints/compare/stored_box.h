// This reads boxes of a checkpoint's tensors, for verify.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/checkpoints/compare/stored_index.h"
#include "backends/checkpoints/compare/verdict.h"

namespace reshard {

/// How many elements a box has along its last axis. A scalar has one.
[[nodiscard]] inline std::int64_t row_length(const Box& box) { return box.empty() ? 1 : box.back().size(); }

/// How many elements after the first corner of `outer` the element at `index` lies.
[[nodiscard]] inline std::int64_t offset_of(const Index& index, const Box& outer, const Strides& strides) {
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis) offset += (index[axis] - outer[axis].begin) * strides[axis];
  return offset;
}

/// Calls `visit` with the index of the first element of each row of `box`, which is not empty.
template <class Visit>
void for_each_row(const Box& box, Visit visit) {
  Index index(box.size());
  for (std::size_t axis = 0; axis < box.size(); ++axis) index[axis] = box[axis].begin;
  for (;;) {
    visit(std::as_const(index));
    std::ptrdiff_t axis = std::ssize(box) - 2;
    for (; axis >= 0 && ++index[axis] == box[axis].end; --axis) index[axis] = box[axis].begin;
    if (axis < 0) return;
  }
}

/// A StoredBox is one box of a stored tensor, read into memory row-major. It does its own strided reads, since verify
/// must not share them with the kernels that it checks.
class StoredBox {
 public:
  /// A stored part, and the part of the box that was read from it.
  struct Origin {
    const StoredSlice* stored = nullptr;
    Box box;
  };

  /// Reads `box` of `tensor` from the first replica of each region.
  void read(const StoredTensor& tensor, const Box& box);
  /// Becomes `first`, but with replica number `replica` of each region that has so many. False if none has.
  [[nodiscard]] bool read_replica(const StoredTensor& tensor, const StoredBox& first, std::size_t replica);

  [[nodiscard]] const Box& box() const { return box_; }
  [[nodiscard]] const Strides& strides() const { return strides_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] std::span<const Origin> origins() const { return origins_; }

  [[nodiscard]] bool has_bytes_of(const StoredBox& other) const;

 private:
  void fill(const StoredSlice& stored, const Box& box);
  void gather(const StoredSlice& stored, const Box& box);

  Box box_;
  Strides strides_;
  DType dtype_ = DType::f32;
  std::vector<std::byte> bytes_;
  std::vector<Origin> origins_;
  std::vector<std::size_t> regions_;  ///< Of each origin.
  std::vector<std::byte> scratch_;
};

}  // namespace reshard
