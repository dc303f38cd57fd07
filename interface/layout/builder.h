#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

/// Builds a Layout one buffer at a time, for all ranks at once. Every layout is made, and so checked, here.
class LayoutBuilder {
 public:
  explicit LayoutBuilder(std::int64_t ranks);

  /// Returns a number for `sharding`, the same for equal shardings. Drops empty slices and joins equal shards.
  /// Throws InputError if a slice leaves its tensor or its buffer, or a rank is unknown or has two shards.
  int add_sharding(Sharding sharding);

  /// Appends a buffer in which `members` are cut by `sharding`.
  /// Throws InputError if their shapes differ from the sharding's, or from what earlier buffers said.
  void add_buffer(BufferLabel label, int sharding, std::span<const Tensor> members);

  /// Appends `buffer` to each of `ranks`.
  void add_buffer(const Buffer& buffer, const std::vector<int>& ranks);

  /// Appends one buffer, as each of several ranks holds it. All have the same label.
  void add_buffer(std::span<const std::pair<const Buffer*, std::vector<int>>> holders);

  [[nodiscard]] Layout build() &&;

 private:
  int add_tensor(const Tensor& tensor);

  LayoutTables tables_;
  std::unordered_map<std::string, int> tensor_numbers_;
  std::unordered_multimap<std::uint64_t, int> sharding_numbers_;
};

}  // namespace reshard
