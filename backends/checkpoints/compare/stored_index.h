// This finds the files that hold each tensor of a checkpoint, for verify.
#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backends/checkpoints/checkpoint.h"
#include "interface/layout/tensor_index.h"

namespace reshard {

/// One rank's copy of one box of a tensor.
struct StoredSlice {
  int rank = 0;
  const Slice* slice = nullptr;
  const checkpoints::Place* place = nullptr;  ///< Of the buffer that it lies in.
};

struct StoredTensor {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<std::vector<StoredSlice>> regions;  ///< The replicas of each distinct box.
};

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

}  // namespace reshard
