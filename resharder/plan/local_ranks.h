#pragma once

#include <algorithm>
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
  LocalRanks(const Layout& layout, std::span<const int> process_of_rank, int process, std::int32_t first_number)
      : layout_(layout), end_number_(first_number) {
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      if (process_of_rank[rank] != process) continue;
      const Rank& added = ranks_[rank] = {end_number_, local_buffers(layout, rank)};
      end_number_ += static_cast<std::int32_t>(added.local_buffers.size());
    }
  }

  [[nodiscard]] const LayoutTables& tables() const { return tables_of(layout_.value()); }
  [[nodiscard]] const std::map<int, Rank>& ranks() const { return ranks_; }
  [[nodiscard]] std::int32_t end_number() const { return end_number_; }

  /// The place of the layout's `row`-th buffer among `rank`'s buffers, if it holds that.
  [[nodiscard]] static std::optional<std::size_t> find(const Rank& rank, int row) {
    const auto found = std::ranges::lower_bound(rank.local_buffers, row, {}, &LocalBuffer::index);
    if (found == rank.local_buffers.end() || found->index != row) return std::nullopt;
    return found - rank.local_buffers.begin();
  }
  [[nodiscard]] std::int32_t number(int rank, int row) const {
    const Rank& local = ranks_.at(rank);
    return local.first_number + static_cast<std::int32_t>(find(local, row).value());
  }

 private:
  std::optional<Layout> layout_;
  std::map<int, Rank> ranks_;
  std::int32_t end_number_ = 0;
};

}  // namespace reshard
