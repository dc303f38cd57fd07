#include "resharder/plan/local_ranks.h"

#include <algorithm>

namespace reshard {

LocalRanks::LocalRanks(const Layout& layout, std::span<const int> process_of_rank, int process,
                       std::int32_t first_number)
    : tables_(&tables_of(layout)), end_number_(first_number) {
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    if (process_of_rank[rank] != process) continue;
    const Rank& added = ranks_[rank] = {end_number_, local_buffers(layout, rank)};
    end_number_ += static_cast<std::int32_t>(added.local_buffers.size());
  }
}

std::optional<std::size_t> LocalRanks::find(const Rank& rank, int row) {
  const auto found = std::ranges::lower_bound(rank.local_buffers, row, {}, &LocalBuffer::index);
  if (found == rank.local_buffers.end() || found->index != row) return std::nullopt;
  return found - rank.local_buffers.begin();
}

std::int32_t LocalRanks::number(int rank, int row) const {
  const Rank& local = ranks_.at(rank);
  return local.first_number + static_cast<std::int32_t>(find(local, row).value());
}

}  // namespace reshard
