#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <tuple>
#include <vector>

#include "interface/layout/builder.h"
#include "resharder/plan/planner.h"

namespace reshard {

/// The source of a connection, as one process sees it.
struct SourceRanks {
  TensorIndex index;
  const RankPlacement& placement;
  int process = 0;

  [[nodiscard]] const Tensor& tensor(int number) const { return index.tables().tensors[number]; }
  [[nodiscard]] DType type_of(int row) const { return index.tables().buffers[row].label.dtype; }
};

/// Says which box of another tensor goes with each box of a matrix.
struct BoxMap {
  /// Maps of one name must agree wherever the matrices are held alike, and the other tensors have one shape.
  std::string_view name;
  std::function<Box(const Box&)> apply;
};

/// Adds `box` at the end of a shard that is flat, and returns its offset.
std::int64_t append_box(Shard& shard, Box box);

/// Builds a layout of the source's ranks, with tensors that each rank derives from its slices of a matrix.
class DerivedLayoutBuilder {
 public:
  /// A buffer of such a tensor, on a rank in this process.
  struct LocalRow {
    int rank = 0;
    int row = 0;
    int input_row = 0;                 ///< The source's buffer with the matrix.
    std::vector<const Slice*> slices;  ///< Of the matrix. The boxes that go with them lie end to end.
  };

  /// Keeps a reference to `source`.
  explicit DerivedLayoutBuilder(const SourceRanks& source) : source_(source), builder_(source.index.tables().ranks) {}

  /// Adds the source's own buffers, without the tensors that are `dropped`. Even one with nothing left in it stays, so
  /// that all keep their places.
  void add_source_buffers(const std::vector<bool>& dropped);

  /// Adds a buffer of `tensor` for each buffer with `matrix`. The result is ordered by input row, and then by rank.
  std::vector<LocalRow> add(int matrix, const Tensor& tensor, DType dtype, const BoxMap& boxes);

  [[nodiscard]] Layout build() && { return std::move(builder_).build(); }

 private:
  struct Derived {
    int sharding = 0;
    std::map<int, std::vector<const Slice*>> local_slices;  ///< By rank.
  };

  [[nodiscard]] Derived derive(int matrix, int use, const Shape& shape, const BoxMap& boxes);

  const SourceRanks& source_;
  LayoutBuilder builder_;
  int rows_ = 0;
  /// By the matrix's form, which of its rows it is, the map's name, and the tensor's shape.
  std::map<std::tuple<int, int, std::string_view, Shape>, Derived> derived_;
};

}  // namespace reshard
