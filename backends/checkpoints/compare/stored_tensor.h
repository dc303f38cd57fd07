// These read any box of a checkpoint's tensors straight from its files, for comparing them.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backends/checkpoints/checkpoint.h"
#include "interface/layout/tensor_index.h"

namespace reshard {

/// One rank's copy of one box of a tensor.
struct StoredSlice {
  int rank = 0;
  Slice slice;
  const checkpoints::Place* place = nullptr;  ///< Of the buffer that it lies in.
};

struct StoredTensor {
  DType dtype = DType::f32;
  Shape shape;
  Interleave interleave;                          ///< Of all its slices.
  std::vector<std::vector<StoredSlice>> regions;  ///< The replicas of each distinct box.
};

/// The same tensor, which has `interleave` already or none, with that for all its slices.
[[nodiscard]] StoredTensor with_interleave(const StoredTensor& tensor, Interleave interleave);

/// A StoredIndex adds to a TensorIndex the file that each part of a tensor lies in. The checkpoint must outlive it, and
/// all that it returns.
class StoredIndex {
 public:
  explicit StoredIndex(const checkpoints::Checkpoint& checkpoint);

  [[nodiscard]] const checkpoints::Checkpoint& checkpoint() const { return checkpoint_; }

  [[nodiscard]] const TensorIndex& tensors() const { return tensors_; }

  /// The tensor's number in the checkpoint's layout.
  [[nodiscard]] std::optional<int> find(std::string_view name) const;
  [[nodiscard]] DType dtype(int tensor) const { return types_[tensor]; }
  [[nodiscard]] const Shape& shape(int tensor) const { return checkpoint_.layout.tensors()[tensor].shape; }
  [[nodiscard]] StoredTensor at(int tensor) const;

 private:
  const checkpoints::Checkpoint& checkpoint_;
  TensorIndex tensors_;
  std::vector<DType> types_;
  std::unordered_map<std::string_view, int> numbers_;
  std::vector<std::vector<int>> rows_;  ///< For each rank: the row of each buffer, ascending.
};

/// One position per axis.
using Index = std::vector<std::int64_t>;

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
    std::size_t region = 0;
  };

  /// Reads `box` of the split shape of `tensor` from the first replica of each region.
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
  void read_held(const StoredSlice& stored, const Box& box);
  void add_constant(const Box& box, float addend);
  void gather(const StoredSlice& stored, const Box& box);

  Box box_;
  Strides strides_;
  DType dtype_ = DType::f32;
  std::vector<std::byte> bytes_;
  std::vector<Origin> origins_;
  std::vector<std::byte> scratch_;
};

}  // namespace reshard
