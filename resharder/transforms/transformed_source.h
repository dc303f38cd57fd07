#pragma once

#include <string>
#include <vector>

#include "interface/layout/tables.h"
#include "resharder/transforms/formula_view.h"

namespace reshard::transforms {

/// A source rank in this process: its own buffers, and after them those that are made from them.
class TransformedSource final : public ReadableSource {
 public:
  /// `layout` is the one that lists them all. It keeps a reference to each argument.
  TransformedSource(ShardSource& origin, const Layout& layout, Workspace& workspace);

  /// Adds a buffer that is worked out as it is read: the results of `views`, each row-major, end to end.
  void add(std::string tensor, DType dtype, std::vector<FormulaView> views);
  /// Adds one that is some bytes of the workspace.
  void add(Interval kept);

  /// A `part` of a matrix in one of its buffers, which has type `dtype` and is not in the workspace.
  [[nodiscard]] FormulaView view_of(std::size_t buffer, DType dtype, const Slice& part);

  /// Acquires the origin, and checks its memory, until release().
  void hold(Version version);
  /// Whether some view's weights are on the GPU, while it is held.
  [[nodiscard]] bool uses_gpu() const;

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override { return memory_; }
  void confirm() override { origin_.confirm(); }
  void release() noexcept override;
  void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const override;
  [[nodiscard]] bool run(std::size_t buffer, const Copy& copy, std::byte* to, bool bypass_cache,
                         std::span<PartialDigest> partials) const override;
  [[nodiscard]] const PlacedFormula* formulas_on_gpu(std::size_t buffer) const override;

 private:
  /// Its views all read one of the rank's own buffers.
  struct Made {
    std::string tensor = {};
    DType dtype = DType::f32;
    std::vector<FormulaView> views = {};
    std::int64_t placed = 0;  ///< Where their formulas are in the workspace, for a GPU.
    Interval kept = {};

    [[nodiscard]] bool is_on_gpu() const { return !views.empty() && views.front().is_on_gpu(); }
    void make(std::int64_t offset, Memory into, OutputWriter& writer) const;
    /// Makes the elements `range` of a view: a row's tail, whole rows, and a row's head.
    void make_range(const FormulaView& view, Interval range, std::byte* to, OutputWriter& writer) const;
  };

  [[nodiscard]] const Made& made(std::size_t buffer) const { return made_[buffer - own_.size()]; }

  ShardSource& origin_;
  const ReadableSource* readable_;
  Layout connected_layout_;
  int rank_;
  std::string name_;
  std::vector<LocalBuffer> own_;
  std::vector<std::int64_t> sizes_;   ///< Of those, in bytes.
  std::vector<BufferLocation> held_;  ///< Likewise.
  std::vector<bool> has_views_;       ///< Likewise.
  const Layout& layout_;
  Workspace& workspace_;
  std::vector<ConstMemory> memory_;
  std::vector<Made> made_;
  bool is_held_ = false;
};

}  // namespace reshard::transforms
