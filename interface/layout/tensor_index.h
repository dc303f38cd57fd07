#pragma once

#include <span>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

/// A TensorIndex looks a layout up by tensor rather than by buffer. Tensors that are held alike have the same form,
/// so what is worked out for one of them serves for all. Its layout() has the same buffers as the one given, but all
/// the slices of a tensor have one interleave, so that their boxes can be compared.
class TensorIndex {
 public:
  struct SliceOfShard {
    const Shard* shard = nullptr;
    const Slice* slice = nullptr;
  };

  struct Replica {
    int rank = 0;
    int use = 0;  ///< Which of `rows_of(tensor)` it lies in.
    const Slice* slice = nullptr;
  };

  /// One box of a tensor, and every place that holds exactly that box.
  struct Region {
    Box box;
    std::vector<Replica> replicas;
  };

  explicit TensorIndex(const Layout& layout);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const LayoutTables& tables() const { return tables_of(layout_); }

  [[nodiscard]] std::span<const SliceOfShard> slices_of(int sharding, int member) const {
    return slices_[sharding][member];
  }
  /// The buffers that a tensor is a member of.
  [[nodiscard]] std::span<const int> rows_of(int tensor) const { return rows_[tensor]; }
  /// The shape that a tensor's boxes refer to.
  [[nodiscard]] Shape split_shape_of(int tensor) const;
  [[nodiscard]] int form_of(int tensor) const { return form_of_[tensor]; }
  [[nodiscard]] std::span<const Region> regions_of(int tensor) const { return forms_[form_of_[tensor]]; }

  /// Which replica of which region of which tensor it is that `rank` holds in `slice` of the `row`-th buffer.
  struct Finding {
    int tensor = 0;
    int region = 0;
    std::size_t replica = 0;
  };
  [[nodiscard]] Finding find(int rank, int row, const Slice& slice) const;

 private:
  using Membership = std::pair<int, int>;  // A sharding, and a member of it.

  [[nodiscard]] std::vector<Region> regions_of(std::span<const Membership> memberships) const;

  Layout layout_;
  std::vector<std::vector<std::vector<SliceOfShard>>> slices_;
  std::vector<std::vector<int>> rows_;
  std::vector<int> form_of_;
  std::vector<std::vector<Region>> forms_;
};

}  // namespace reshard
