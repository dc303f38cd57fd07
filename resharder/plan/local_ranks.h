#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

/// LocalRanks lists the ranks of one side that a process hosts, and the numbers that copies know their buffers by.
class LocalRanks {
 public:
  struct Rank {
    std::int32_t first_number = 0;
    std::vector<LocalBuffer> local_buffers;
  };

  LocalRanks() = default;
  /// It must not outlive `layout` and its copies.
  LocalRanks(const Layout& layout, std::span<const int> process_of_rank, int process, std::int32_t first_number);

  [[nodiscard]] const LayoutTables& tables() const { return *tables_; }
  [[nodiscard]] const std::map<int, Rank>& ranks() const { return ranks_; }
  [[nodiscard]] std::int32_t end_number() const { return end_number_; }

  /// The place of the layout's `row`-th buffer among `rank`'s buffers, if it holds that.
  [[nodiscard]] static std::optional<std::size_t> find(const Rank& rank, int row);
  [[nodiscard]] std::int32_t number(int rank, int row) const;

 private:
  const LayoutTables* tables_ = nullptr;
  std::map<int, Rank> ranks_;
  std::int32_t end_number_ = 0;
};

}  // namespace reshard
