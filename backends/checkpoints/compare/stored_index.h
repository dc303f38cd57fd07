#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backends/checkpoints/checkpoint.h"
#include "interface/layout/tables.h"

namespace reshard {

/// One rank's copy of one box of a tensor.
struct StoredSlice {
  int rank = 0;
  DType dtype = DType::f32;
  const Slice* slice = nullptr;
  const checkpoints::Place* place = nullptr;  ///< Of the buffer that it lies in.
};

struct StoredTensor {
  DType dtype = DType::f32;  ///< Wide enough for all its parts.
  Shape shape;
  std::vector<std::vector<StoredSlice>> regions;  ///< The replicas of each distinct box.
};

/// Finds where a checkpoint stores each tensor. The checkpoint must outlive it, and all that it returns.
class StoredIndex {
 public:
  explicit StoredIndex(const checkpoints::Checkpoint& checkpoint);

  [[nodiscard]] const checkpoints::Checkpoint& checkpoint() const { return checkpoint_; }

  /// The tensor's number in the checkpoint's layout.
  [[nodiscard]] std::optional<int> find(std::string_view name) const;
  [[nodiscard]] DType dtype(int tensor) const { return types_[tensor]; }
  [[nodiscard]] const Shape& shape(int tensor) const { return checkpoint_.layout.tensors()[tensor].shape; }
  /// Throws InputError if its parts have types that no one type can hold.
  [[nodiscard]] StoredTensor at(int tensor) const;

 private:
  const checkpoints::Checkpoint& checkpoint_;
  std::vector<DType> types_;
  std::unordered_map<std::string_view, int> numbers_;
  std::vector<std::vector<std::pair<int, int>>> uses_;  ///< For each tensor: a buffer row, and which member it is.
  std::vector<std::vector<int>> rows_;                  ///< For each rank: the row of each buffer, ascending.
};

}  // namespace reshard
