#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "interface/layout/builder.h"
#include "interface/layout/tensor_index.h"
#include "resharder/transforms/pipeline.h"

namespace reshard::transforms {

/// A layout's tensors by name.
class TensorsByName {
 public:
  struct Entry {
    int number = 0;
    const Tensor* tensor = nullptr;
    DType dtype = DType::f32;  ///< The widest that it is held in.
  };

  explicit TensorsByName(Layout layout);

  /// Null if there is none.
  [[nodiscard]] const Entry* find(const std::string& name) const;
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

 private:
  Layout layout_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string_view, int> numbers_;
};

/// Says which box of another tensor goes with each box of a matrix.
struct BoxMap {
  /// Maps of one name must agree wherever the matrices are held alike, and the other tensors have one shape.
  std::string_view name;
  std::function<Box(const Box&)> apply;
};

/// A matrix that is made from another, by the ranks that hold that.
struct DerivedTensor {
  Tensor tensor;
  DType dtype = DType::f32;
  BoxMap boxes;
};

/// One change to a pipeline's tensors. Every process makes the same calls, whatever ranks it has.
class Pass {
 public:
  using Entry = TensorsByName::Entry;
  /// For a box that this process has of a matrix: where in the workspace the box that goes with it will be, row-major.
  using Fetched = std::function<std::int64_t(const Rect&)>;

  explicit Pass(Pipeline& pipeline);

  /// The tensors as they were before this pass.
  [[nodiscard]] const TensorsByName& tensors() const { return tensors_; }
  [[nodiscard]] const TensorIndex& tensor_index() const { return tensor_index_; }
  [[nodiscard]] bool covers(const std::string& name) const { return !only_ || only_->contains(name); }

  /// Takes a tensor out of the layout. This pass can still use it.
  void drop(const Entry& tensor) { dropped_[tensor.number] = true; }
  /// Drops `other`, and brings each process the boxes of it that go with its own of `matrix`. They must cover it.
  [[nodiscard]] Fetched fetch(const Entry& matrix, const Entry& other, DType dtype, const BoxMap& boxes);
  /// Adds a tensor that is worked out as it is read. `derive` turns the formula of each view of `matrix` into its own.
  void make(const Entry& matrix, const DerivedTensor& derived, const std::function<Formula(const Formula&)>& derive);
  /// Adds one that tasks are to write in the workspace. `tell` gets each view of `matrix`, and where its box goes.
  void keep(const Entry& matrix, const DerivedTensor& derived,
            const std::function<void(const FormulaView&, std::int64_t)>& tell);
  [[nodiscard]] Workspace& workspace() { return pipeline_.workspace_; }
  [[nodiscard]] int threads() const { return pipeline_.threads_; }
  /// Runs `task` in each update, once all has been fetched and the earlier tasks have run.
  void after_fetching(std::function<void()> task) { tasks_.push_back(std::move(task)); }

  /// Changes the pipeline.
  void finish() &&;

 private:
  struct Use {
    int row = 0;
    int member = 0;
  };

  /// A tensor's sharding for fetching, and where this process's boxes lie in its shard, in elements.
  struct FetchSharding {
    int number = 0;
    std::int64_t elements = 0;
    std::map<Box, std::int64_t> offsets;
  };

  struct MadeRow {
    Tensor tensor;
    DType dtype;
    int sharding;
  };

  struct Local {
    TransformedSource* rank = nullptr;
    std::unordered_map<int, std::size_t> buffer_of_row;
  };

  /// By the matrix's form, a use of it, the map's name, and the other tensor's shape.
  using Key = std::tuple<int, std::size_t, std::string_view, Shape>;

  [[nodiscard]] FetchSharding sharding_for_fetching(const Entry& matrix, const Shape& shape, const BoxMap& boxes);
  [[nodiscard]] Sharding sharding_for_making(const Use& use, const DerivedTensor& derived) const;
  /// Adds the derived tensor's buffers to the layout, and calls `add` for each that a rank in this process gets, with
  /// the views of `matrix` that it has something for.
  void add_buffers(const Entry& matrix, const DerivedTensor& derived,
                   const std::function<void(TransformedSource&, std::vector<FormulaView>)>& add);
  [[nodiscard]] std::map<int, std::vector<FormulaView>> views_here(const Use& use, const DerivedTensor& derived) const;
  void keep_rows();
  void add_steps();

  Pipeline& pipeline_;
  TensorIndex tensor_index_;
  TensorsByName tensors_;
  std::optional<std::unordered_set<std::string>> only_;
  std::vector<std::vector<Use>> uses_;
  std::vector<Local> locals_;  ///< By rank.
  std::vector<bool> dropped_;

  LayoutBuilder next_;
  std::map<Key, int> made_shardings_;
  std::vector<MadeRow> made_rows_;

  LayoutBuilder wanted_;
  std::map<Key, FetchSharding> fetch_shardings_;
  std::vector<Interval> fetched_;
  bool fetches_from_origins_ = false;

  std::int64_t first_byte_;  ///< Of this pass's part of the workspace.
  std::vector<std::function<void()>> tasks_;
};

}  // namespace reshard::transforms
