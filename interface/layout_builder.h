#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "interface/layout_tables.h"

namespace reshard {

/// Builds a Layout one buffer at a time, for all ranks at once. Every layout is made, and so checked, here.
class LayoutBuilder {
 public:
  explicit LayoutBuilder(std::int64_t ranks);

  /// Returns a number for `cut`, the same for equal cuts. Drops empty parts and joins equal shares.
  /// Throws InputError if a part leaves its tensor or its buffer, or a rank is unknown or has two shares.
  int add_cut(Cut cut);

  /// Appends a buffer in which `members` are cut by `cut`.
  /// Throws InputError if their shapes differ from the cut's, or from what earlier buffers said.
  void add_buffer(BufferLabel label, int cut, std::span<const Tensor> members);

  /// Appends `buffer` to each of `ranks`.
  void add_buffer(const Buffer& buffer, const std::vector<int>& ranks);

  /// Appends one buffer, as each of several ranks holds it. All have the same label.
  void add_buffer(std::span<const std::pair<const Buffer*, std::vector<int>>> holders);

  [[nodiscard]] Layout build() &&;

 private:
  int add_tensor(const Tensor& tensor);

  LayoutTables tables_;
  std::unordered_map<std::string, int> tensor_numbers_;
  std::unordered_multimap<std::uint64_t, int> cut_numbers_;
};

}  // namespace reshard
