#pragma once

#include <string>
#include <vector>

#include <reshard/source.h>

#include "support/shards.h"

namespace reshard::test {

/// Every rank of a layout, filled with real weights by a Connection in this process.
class Loaded {
 public:
  /// From one of the test models. A piece with an addend must be in BF16, and holds the weights less that.
  Loaded(const std::string& model, const Layout& layout);
  /// From `other`, whose padding is poisoned first.
  Loaded(Loaded& other, const Layout& layout);

  [[nodiscard]] std::vector<Shards>& ranks() { return ranks_; }

 private:
  void fill_from(const std::vector<std::unique_ptr<ShardSource>>& sources);

  Layout layout_;
  std::vector<Shards> ranks_;
};

}  // namespace reshard::test
