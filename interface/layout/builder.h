#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

/// A LayoutBuilder makes a Layout one buffer at a time, for all ranks at once. Every layout is made, and so checked,
/// here.
class LayoutBuilder {
 public:
  /// One buffer, while the ranks that hold it are being collected.
  struct Row {
    BufferLabel label;
    std::vector<int> tensors = {};
    std::unordered_map<int, int> member_of_tensor = {};
    std::vector<std::pair<int, int>> holders = {};  ///< A rank, and the number of its shard.
  };

  explicit LayoutBuilder(std::int64_t ranks);

  /// Returns a number for `sharding`, the same for equal shardings. Drops empty slices and joins equal shards.
  /// Throws InputError if a slice leaves its tensor or its buffer, or a rank is unknown or has two shards.
  int add_sharding(Sharding sharding);

  /// Appends a buffer in which `members` are cut by `sharding`.
  /// Throws InputError if their shapes differ from the sharding's, or from what earlier buffers said.
  void add_buffer(BufferLabel label, int sharding, std::span<const Tensor> members);

  /// Appends `buffer` to each of `ranks`.
  void add_buffer(const Buffer& buffer, const std::vector<int>& ranks);

  /// Notes in `row` that each of `ranks` holds it as `buffer`. Hundreds of ranks of thousands of tensors make millions
  /// of buffers but few that differ in form, so each form is kept once.
  /// Throws InputError if a tensor had another shape before.
  void hold(Row& row, std::span<const int> ranks, const Buffer& buffer);

  /// Appends a buffer once all its holders have been noted.
  void add_buffer(Row row);

  /// Throws InputError if a tensor is interleaved in two ways, or has an addend in a type that is not cast.
  [[nodiscard]] Layout build() &&;

 private:
  int add_tensor(const Tensor& tensor);
  int add_shard(Shard shard);

  LayoutTables tables_;
  std::unordered_map<std::string, int> tensor_numbers_;
  std::unordered_multimap<std::uint64_t, int> sharding_numbers_;
  std::vector<Shard> shards_;  ///< Of the rows, without their ranks.
  std::unordered_multimap<std::uint64_t, int> shard_numbers_;
};

/// A RowAligner puts several ranks' lists of buffers in rows with one label each, keeping each list's own order.
class RowAligner {
 public:
  void start_list() { earliest_ = 0; }

  /// The row of the list's next buffer. New rows are numbered on from the last.
  [[nodiscard]] std::size_t place(const BufferLabel& label) {
    std::vector<std::size_t>& alike = rows_by_label_[label];
    auto row = std::ranges::lower_bound(alike, earliest_);
    if (row == alike.end()) row = alike.insert(row, rows_++);
    earliest_ = *row + 1;
    return *row;
  }

 private:
  std::map<BufferLabel, std::vector<std::size_t>> rows_by_label_;
  std::size_t rows_ = 0;
  std::size_t earliest_ = 0;
};

}  // namespace reshard
