#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

/// A LineUp puts several ranks' lists of buffers in rows with one label each, keeping each list's own order.
class LineUp {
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
