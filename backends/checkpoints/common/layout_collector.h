#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "interface/layout/tables.h"

namespace reshard::checkpoints {

/// Kimi-K2 has about 140,000 tensors, with the scales of its FP8 weights.
constexpr std::size_t kMaxTensors = std::size_t{1} << 20;

/// Gathers the buffers of a checkpoint's ranks into a Layout. Hundreds of ranks of thousands of tensors make
/// millions of buffers but few that differ in form, so each form is kept once, and some 50 bytes for each buffer.
class LayoutCollector {
 public:
  explicit LayoutCollector(int ranks);

  /// Throws InputError if the file is too short for the buffer, or a tensor had another shape or type before.
  void add(int rank, StoredBuffer stored);

  /// The layout, and the places of each rank's buffers in the layout's order.
  [[nodiscard]] std::pair<Layout, std::vector<std::vector<Place>>> finish() &&;

 private:
  /// One buffer, on each rank that has it.
  struct Row {
    BufferLabel label;
    std::vector<int> tensors = {};
    std::unordered_map<int, int> member_of_tensor = {};
    std::vector<std::pair<int, int>> holders = {};  ///< A rank, and the number of its shard.
  };

  /// A rank that has several buffers with one label uses a row for each.
  struct Namesakes {
    std::vector<int> rows;
    int rank = -1;
    std::size_t used = 0;  ///< By that rank.
  };

  int row_for(int rank, const Buffer& buffer);
  int tensor_number(const Tensor& tensor, DType dtype, const Place& place);
  int shard_number(Shard shard);

  std::vector<Row> rows_;
  std::map<BufferLabel, Namesakes> namesakes_;
  std::vector<Tensor> tensors_;
  std::vector<DType> types_;  ///< Of `tensors_`.
  std::unordered_map<std::string, int> tensor_numbers_;
  std::vector<Shard> shards_;
  std::unordered_multimap<std::uint64_t, int> shard_numbers_;
  std::vector<std::vector<std::pair<int, Place>>> places_;  ///< For each rank, with their rows.
};

}  // namespace reshard::checkpoints
